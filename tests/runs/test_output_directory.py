import json
import os
import resource
from pathlib import Path

import pytest

from hcm_torch.errors import HcmError
from hcm_torch.runs.input_protection import RunInput
from hcm_torch.runs.jsonl_io import append_lines, encode_lines, read_complete_lines
from hcm_torch.runs.manifest import RunHeader, read_manifest
from hcm_torch.runs.output_directory import lock_output_directory

HEADER = RunHeader("infer", {"model": 1})


def write_run(names=("a.txt", "masks/deep/b.png"), header=HEADER, inputs=(), **flags):
    run_inputs = [RunInput("data.root", Path(path)) for path in inputs]
    with lock_output_directory("out", header, [], lambda: run_inputs, **flags) as directory:
        directory.start_run(header)
        for name in names:
            directory.write_lines(name, [b"output"])
        return directory


def write_files(contents):
    for name, content in contents.items():
        Path("out", name).parent.mkdir(parents=True, exist_ok=True)
        Path("out", name).write_text(content)


def list_files():
    return sorted(path.relative_to("out").as_posix() for path in Path("out").rglob("*") if path.is_file())


def test_results_are_kept_by_default():
    assert not write_run(resume=True).is_resumed
    with pytest.raises(HcmError, match="contains results"):
        write_run()
    with pytest.raises(HcmError, match="differs from that one in model, seed"):
        write_run(header=RunHeader("infer", {"model": 2, "seed": 0}), resume=True)
    with pytest.raises(HcmError, match="another command"):
        write_run(header=RunHeader("train", {}), overwrite=True)
    assert write_run(resume=True).is_resumed


def test_overwrite_deletes_only_the_files_of_the_run():
    write_run()
    write_files({"notes.txt": "", "masks/user.png": "", "masks/deep/.0123.hcm-part": ""})
    write_run(["c.txt"], overwrite=True)
    assert list_files() == [".hcm_run", "c.txt", "masks/user.png", "notes.txt"]
    assert not Path("out/masks/deep").exists()


@pytest.mark.parametrize("name", ["a.txt", "masks/deep/b.png", ".hcm_run"])
def test_user_file_is_never_replaced(name):
    write_files({name: "user data"})
    with pytest.raises(HcmError, match="not listed in the run manifest"):
        write_run(overwrite=True)
    assert Path("out", name).read_text() == "user data"


def test_planned_conflict_is_reported_before_the_earlier_run_is_deleted():
    write_run()
    write_files({"c.txt": "user data"})
    with pytest.raises(HcmError, match=r"c\.txt"), lock_output_directory("out", HEADER, ["c.txt"], overwrite=True):
        pytest.fail("the directory was granted")
    assert Path("out/a.txt").exists()


def test_files_behind_a_symbolic_link_are_not_deleted_or_replaced():
    write_run()
    Path("out/masks").rename("corrected")
    Path("out/masks").symlink_to("../corrected")
    Path("corrected/deep/b.png").write_text("user data")
    with pytest.raises(HcmError, match="symbolic link"):
        write_run(overwrite=True)
    assert Path("corrected/deep/b.png").read_text() == "user data"


def test_symbolic_link_to_an_output_is_an_input_but_a_hard_link_is_a_copy():
    write_run()
    Path("symbolic.txt").symlink_to("out/a.txt")
    os.link("out/a.txt", "hard.txt")
    with pytest.raises(HcmError, match="is an input of this run"):
        write_run(inputs=["symbolic.txt"], overwrite=True)
    write_run([], inputs=["hard.txt"], overwrite=True)
    assert Path("hard.txt").read_text() == "output"


def test_manifest_cannot_point_outside_its_directory(tmp_path):
    write_run()
    Path("keep.txt").touch()
    append_lines(Path("out/.hcm_run"), encode_lines(["../keep.txt", str(tmp_path / "keep.txt")]))
    write_run(overwrite=True)
    assert Path("keep.txt").exists()


def test_manifest_drops_a_file_that_was_never_created():
    with lock_output_directory("out", HEADER) as directory:
        directory.start_run(HEADER)
        directory.record_names(["missing.txt"])
        directory.write_json("a.json", {})
    assert read_manifest(Path("out")).names == ["a.json"]


def test_earlier_run_survives_a_failure_before_the_start():
    write_run()
    before = list_files()
    with pytest.raises(ZeroDivisionError), lock_output_directory("out", HEADER, overwrite=True):
        raise ZeroDivisionError
    assert list_files() == before


def test_two_runs_cannot_share_a_directory():
    with lock_output_directory("out", HEADER), pytest.raises(HcmError, match="another run is writing"):
        write_run()


def test_version_1_run_is_not_resumed_and_overwrite_keeps_what_it_never_wrote():
    planned_names = ["results.jsonl", "summary.json", "metrics.json", "report.html", "coco.json", "figures", "masks"]
    planned_names += [f"{kind}/{name}.png" for name in "abc" for kind in ("masks", "instances")]
    user_files = dict.fromkeys(["coco.json", "masks/c.png", "metrics.json", "report.html", "summary.json"], "user data")
    write_files(user_files | {f"{kind}/{name}.png": "" for name in "ab" for kind in ("masks", "instances")})
    write_files({"results.jsonl": json.dumps({"image": "a.jpg", "mask": "masks/a.png"}) + "\n"})
    Path("out/.hcm_run").write_bytes(encode_lines([{"command": "infer", "identity": {"model": 1}}, *planned_names]))
    with pytest.raises(HcmError, match="another version of hcm_torch"):
        write_run(resume=True)
    write_run([], overwrite=True)
    assert list_files() == [".hcm_run", *user_files]


def test_line_that_exceeds_the_disk_is_not_partly_written():
    path = Path("rows")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    append_lines(path, b'"first"\n')
    resource.setrlimit(resource.RLIMIT_FSIZE, (20, limits[1]))
    try:
        with pytest.raises(OSError, match="rows"):
            append_lines(path, encode_lines(["x" * 50]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == b'"first"\n'
    path.write_bytes(b'"first"\n"sec')
    assert list(read_complete_lines(path)) == [b'"first"\n']
