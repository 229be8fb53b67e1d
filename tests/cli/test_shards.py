import shutil
from itertools import chain
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hcm_torch.runs.shards import Shard


@given(image_count=st.integers(0, 40), shard_count=st.integers(1, 12), start=st.sampled_from([0, 1]))
def test_shards_are_balanced_and_cover_each_image_once(image_count, shard_count, start):
    images = list(range(image_count))
    shards = [Shard.from_string(f"{start + index}/{shard_count}").select_items(images) for index in range(shard_count)]
    assert sorted(chain(*shards)) == images
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


@pytest.fixture(scope="module")
def shards(commands, inference_arguments, tmp_path_factory):
    directory = tmp_path_factory.mktemp("shards")
    results = [commands.run_infer(*inference_arguments, f"shard={i}/3", f"out={directory}/{i}") for i in (1, 2, 3)]
    assert [result.status for result in results] == [0, 3, 0]
    return directory


def test_merged_shards_equal_one_run(commands, shards, reference_run):
    before = commands.read_files(shards)
    result = commands.run_merge(shards / "3", shards / "1", shards / "2", "out=merged")
    assert result.status == 3 and result.stdout.splitlines()[-1] == reference_run[1].stdout.splitlines()[-1]
    assert commands.read_outputs("merged") == commands.read_outputs(reference_run[0])
    assert "contains results" in commands.run_merge(shards, "out=merged").error
    assert commands.run_merge(shards, "out=merged", "overwrite=true").status == 3
    assert commands.read_files(shards) == before


def test_shard_may_be_empty(commands, checkpoint, image_root):
    for number in (1, 2):
        arguments = [f"ckpt={checkpoint}", f"data.root={image_root / 'b.png'}", f"shard={number}/2"]
        assert commands.run_infer(*arguments, f"out=parts/{number}").status == 0
    assert commands.run_merge("parts", "out=merged").status == 0
    assert len(commands.read_rows("merged")) == 1


def test_merge_requires_all_finished_shards_of_one_run(commands, shards, inference_arguments, reference_run):
    first_two = [shards / "1", shards / "2"]
    assert "shard 3/3 is missing" in commands.run_merge(*first_two, "out=merged").error
    assert "contains no results" in commands.run_merge(reference_run[0], "out=merged").error
    assert "one of the shards" in commands.run_merge(shards, f"out={shards / '1'}", "overwrite=true").error
    assert "out=MERGED" in commands.run_merge(shards).error
    assert "overwrite=yes is invalid" in commands.run_merge(shards, "out=merged", "overwrite=yes").error
    shutil.copytree(shards / "3", "third")
    assert "both shard 3/3" in commands.run_merge(shards, "third", "out=merged").error
    Path("third/summary.json").unlink()
    assert "did not finish" in commands.run_merge(*first_two, "third", "out=merged").error
    commands.run_infer(*inference_arguments, "shard=3/3", "search.mirror=false", "out=third", "overwrite=true")
    assert "differ in search.mirror" in commands.run_merge(*first_two, "third", "out=merged").error
    manifest = Path("third/.hcm_run")
    manifest.write_text(manifest.read_text().replace(', "refused": false, "version": 2', ""))
    assert "another version of hcm_torch" in commands.run_merge(*first_two, "third", "out=merged").error
    assert not Path("merged").exists()
