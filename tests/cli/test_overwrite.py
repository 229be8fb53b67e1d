"""overwrite=true deletes the earlier run's files, and neither an input nor a user's file."""

import shutil
from pathlib import Path

import pytest


@pytest.fixture
def arguments(reference_run, checkpoint, image_root):
    """The arguments that overwrite a copy of the reference run with a run on one image."""
    shutil.copytree(reference_run[0], "out")
    return [f"ckpt={checkpoint}", "data=folder", f"data.root={image_root / 'b.png'}", "out=out", "overwrite=true"]


def test_exports_of_the_earlier_run_are_deleted(commands, arguments):
    exports = {"coco.json", "detections.csv", "cutouts", "crops", "metrics.json"}
    assert exports < {path.name for path in Path("out").iterdir()}
    Path("out/masks/user.png").touch()
    assert "contains results" in commands.run_infer(*arguments, "overwrite=false").error
    assert commands.run_infer(*arguments).status == 0
    assert exports.isdisjoint(path.name for path in Path("out").iterdir())
    assert sorted(path.name for path in Path("out/masks").iterdir()) == ["b.png", "user.png"]

    Path("out/metrics.json").write_text("user data")
    assert commands.run_infer(*arguments).status == 0
    assert Path("out/metrics.json").read_text() == "user data"


@pytest.mark.parametrize(
    "argument",
    [
        "data.masks=out/masks/b.png",
        "data.masks=file_link.png",
        "data.root=out/crops",
        "data.root=directory_link",
        "landmarks=labeled.json",
        "ckpt=out/coco.json",
        "evidence.backbone=out/figures",
    ],
)
def test_inputs_are_never_deleted(commands, arguments, checkpoint, write_labelme, argument):
    Path("file_link.png").symlink_to("out/crops/b_1.png")
    Path("directory_link").symlink_to("out/cutouts")
    write_labelme("labeled.json", "out/crops/b_1.png", 0)
    shutil.copy(checkpoint, "out/coco.json")
    before = commands.read_files("out")
    assert f"({argument.partition('=')[0]})" in commands.run_infer(*arguments, argument).error
    assert commands.read_files("out") == before


def test_merge_keeps_the_images_of_its_shards(commands, arguments, checkpoint):
    commands.run_infer(f"ckpt={checkpoint}", "data.root=out/crops/b_1.png", "shard=1/1", "out=shard")
    assert "(data.root)" in commands.run_merge("shard", "out=out", "overwrite=true").error
    assert Path("out/crops/b_1.png").exists()
