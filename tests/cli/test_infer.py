import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import hcm_torch
from hcm_torch.runs.resources import ResourceAllocation

REQUIRES_NO_CUDA = pytest.mark.skipif(torch.cuda.is_available(), reason="has CUDA")


def test_every_image_gets_a_row_and_masks(commands, reference_run, image_root):
    directory, result = reference_run
    rows = {row["image"]: row for row in commands.read_rows(directory)}
    assert list(rows) == ["a.jpg", "a.png", "b.png", "blank.png", "broken.jpg", "sub/c.png", "sub/d.png"]
    assert rows.pop("broken.jpg")["error"] and result.status == 3 and "broken.jpg" in result.stderr
    assert len({row["mask"] for row in rows.values()}) == 6
    for name, row in rows.items():
        with Image.open(directory / row["mask"]) as mask, Image.open(image_root / name) as image:
            assert mask.size == image.size == (row["width"], row["height"])
            assert np.asarray(mask).any() == bool(row["detections"]) == (name != "blank.png")


def test_last_line_has_the_counts(commands, reference_run):
    directory, result = reference_run
    assert result.stdout.splitlines()[-1] == "7 images: 1 with none, 5 with one, 0 with several, 1 unreadable"
    assert "Skipped: 1 .txt" in result.stdout and "no detection" not in result.stderr
    metrics = commands.read_json(directory, "metrics.json")
    assert metrics["photos"] == 5 and "training_images" not in metrics


def test_manifest_lists_exactly_the_written_files(commands, reference_run):
    files = commands.read_files(reference_run[0])
    _, *names = map(json.loads, files.pop(".hcm_run").splitlines())
    assert sorted(names) == sorted(files)


def test_output_directory_may_be_under_the_image_root_but_not_contain_images(commands, checkpoint, image_root):
    Path("images").mkdir()
    shutil.copy(image_root / "b.png", "images")
    arguments = [f"ckpt={checkpoint}", "data.root=images"]
    assert "contains the input images" in commands.run_infer(*arguments, "out=images").error
    for directory in ("images/first", "images/second"):
        assert commands.run_infer(*arguments, f"out={directory}").status == 0
        assert [row["image"] for row in commands.read_rows(directory)] == ["b.png"]


def test_corrupt_ground_truth_is_named_and_stops_nothing(commands, checkpoint, image_root):
    Path("b.png").write_bytes(b"not a mask")
    result = commands.run_infer(f"ckpt={checkpoint}", f"data.root={image_root}/b.png", "data.masks=b.png", "out=out")
    assert result.status == 3 and "b.png" in result.stderr
    assert commands.read_rows("out")[0]["detections"]


def test_landmarks_are_transferred_and_their_errors_reported(commands, checkpoint, image_root, write_labelme):
    Path("labeled").mkdir()
    for index in range(2):
        write_labelme(f"labeled/{index}.json", f"labeled/{index}.png", index)
    arguments = [f"ckpt={checkpoint}", f"data.root={image_root / 'b.png'}"]
    result = commands.run_infer(*arguments, "landmarks=labeled", "out=both")
    error = commands.read_json("both/summary.json")["landmark_errors"]["cœur"]
    assert "Leave-one-out error" in result.stdout and f"{error:.1f} px" in result.stdout
    assert list(commands.read_rows("both")[0]["detections"][0]["landmarks"]) == ["cœur"]
    result = commands.run_infer(*arguments, "landmarks=labeled/0.json,./labeled/0.json", "out=one")
    assert "1 landmark from 1 labeled image" in result.stdout and "Leave-one-out" not in result.stdout


def test_warnings_and_the_best_rejected_score_are_reported(commands, checkpoint, image_root, monkeypatch):
    stream = hcm_torch.Model.stream
    changes = {"warnings": ("skipped 2 pages",), "best_rejected_score": 0.42}
    monkeypatch.setattr(
        hcm_torch.Model,
        "stream",
        lambda *args, **options: (replace(item, **changes) for item in stream(*args, **options)),
    )
    result = commands.run_infer(f"ckpt={checkpoint}", f"data.root={image_root / 'blank.png'}", "out=out")
    assert result.status == 0 and "blank.png: skipped 2 pages" in result.stderr
    assert "best rejected score is 0.42, in blank.png" in result.stderr and "search.smallest" in result.stderr
    assert commands.read_json("out/summary.json")["warnings"] == {"blank.png": ["skipped 2 pages"]}


def test_caltech101_without_annotations_says_that_nothing_was_scored(commands, checkpoint, image_root):
    category = Path("caltech/101_ObjectCategories/butterfly")
    category.mkdir(parents=True)
    for number in (1, 2):
        shutil.copy(image_root / "a.jpg", category / f"image_000{number}.jpg")
    arguments = ["data=caltech101", "data.root=caltech", "data.train_count=1", "data.url=null"]
    result = commands.run_infer(f"ckpt={checkpoint}", *arguments)
    assert result.status == 0 and "nothing was scored" in result.stderr
    assert "nothing was scored" in commands.run_train(*arguments, "evaluate=true").error


def test_all_devices_give_the_outputs_of_one(commands, inference_arguments, reference_run, monkeypatch):
    allocations = [ResourceAllocation(thread_count=1)] * 2  # Two CPU workers stand for two GPUs.
    monkeypatch.setattr("hcm_torch.runs.inference.allocate_all_gpus", lambda: allocations)
    result = commands.run_infer(*inference_arguments, "device=all", "out=out")
    assert result.status == 3 and "Detecting on 2 GPUs" in result.stdout
    assert commands.read_outputs("out") == commands.read_outputs(reference_run[0])


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("ckpt=corrupt.pt", "corrupt.pt"),
        ("ckpt=missing", "missing"),
        ("landmarks=missing.json", "missing.json does not exist"),
        ("landmarks=.", "contains no"),
        ("shard=3/2", "shard=3/2 is invalid"),
        ("search.count=many", "search.count"),
        ("search.rotation=-5", "search.rotation"),
        ("evidence=dinov2", "evidence is a key of train.py"),
        ("out=corrupt.pt", "is a file"),
        pytest.param("device=cuda", "CUDA", marks=REQUIRES_NO_CUDA),
        pytest.param("device=all", "CUDA", marks=REQUIRES_NO_CUDA),
    ],
)
def test_invalid_argument_gives_one_line_and_no_results(commands, checkpoint, image_root, argument, expected):
    Path("corrupt.pt").write_bytes(checkpoint.read_bytes()[:500])
    result = commands.run_infer(f"ckpt={checkpoint}", f"data.root={image_root}", "out=out", argument)
    assert expected in result.error and result.stderr.count("\n") == 1
    assert not Path("out").exists()


def test_checkpoint_is_required(commands):
    assert "ckpt is missing" in commands.run_infer().error


def test_default_run_imports_no_slow_package(commands, checkpoint, image_root):
    _, *arguments = commands.make_command_line("infer.py", f"ckpt={checkpoint}", f"data.root={image_root / 'a.jpg'}")
    process = subprocess.run(
        [sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, check=True
    )
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "hydra" in modules
    assert modules.isdisjoint({"torchvision", "matplotlib", "scipy", "transformers", "joblib", "submitit"})
    assert len(list(Path("outputs").glob("*/results.jsonl"))) == 1
