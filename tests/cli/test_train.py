import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

import hcm_torch
from hcm_torch.data.demo import make_demo_image

FAST_LEARNING = [
    "bottom_up.triplet_count=5000",
    "bottom_up.candidates=40",
    "learn.seed_count=60",
    "learn.hypothesis_count=2",
    "learn.finalists=1",
    "learn.alignment_iterations=2",
    "learn.refinement_iterations=1",
]


@pytest.fixture(scope="module")
def training_run(commands, tmp_path_factory):
    """The arguments, output directory and result of a run on a directory with a corrupt image and a two-page TIFF."""
    root = tmp_path_factory.mktemp("training")
    for name in ("images", "masks"):
        (root / name).mkdir()
    for index in range(5):
        image, mask = map(Image.fromarray, make_demo_image(index))
        image.save(root / f"images/{index}.tif", save_all=True, append_images=[image.copy()] if index == 0 else [])
        mask.save(root / f"masks/{index}.png")
    (root / "images/broken.jpg").write_bytes(b"not an image")
    (root / "images/raw.CR2").touch()
    arguments = ["data=folder", f"data.root={root / 'images'}", f"data.masks={root / 'masks'}", "evaluate=true"]
    arguments += [*FAST_LEARNING, "learn.refuse=false", "search.count=1", "device=cpu"]
    return arguments, root / "run", commands.run_train(*arguments, f"out={root / 'run'}")


@pytest.fixture
def refused_model(training_run):
    model = hcm_torch.load(training_run[1])
    model.record = replace(model.record, refusal="no common object")
    return model


def test_run_writes_its_files_and_reports_its_inputs(training_run):
    _, directory, result = training_run
    assert result.status == 3 and "broken.jpg" in result.stderr and "0.tif: skipped" in result.stderr
    expected = {".hcm_run", ".hcm_digests", "model.pt", "summary.json", "metrics.json", "report.html", "figures"}
    assert {path.name for path in directory.iterdir()} == expected
    for text in ("Suspicious coincidence", "Excluded", "camera RAW"):
        assert text in result.stdout


def test_summary_has_table_2_and_the_settings(commands, training_run):
    summary = commands.read_json(training_run[1], "summary.json")
    table = summary["table_2"]
    assert [row["level"] for row in table] == list(range(len(table))) and len(table) > 1
    assert f"{table[1]['compositions']:,}" in training_run[2].stdout
    names = {*summary["photos"]["used"], *summary["photos"]["left_out"]}
    assert names == {"broken.jpg", *(f"{index}.tif" for index in range(5))}
    assert summary["settings"]["search"]["count"] == 1 and len(summary["warnings"]) == 1
    assert summary["device"] == "cpu" and summary["versions"]["torch"] and summary["seconds"]["total"] > 0


def test_score_on_training_images_is_labeled(commands, training_run):
    _, directory, training_result = training_run
    inference_result = commands.run_infer(f"ckpt={directory}", "out=out", "device=cpu")
    used_count = len(commands.read_json(directory, "summary.json")["photos"]["used"])
    for result in (training_result, inference_result):
        assert "Training score against 5 ground-truth masks" in result.stdout
    metrics = commands.read_json(directory, "metrics.json")
    assert metrics["training_images"] == used_count > 0
    assert commands.read_json("out/metrics.json") == pytest.approx(metrics | {"unscored": 1})
    assert "(training score)" in Path("out/report.html").read_text(encoding="utf-8")


def test_inference_inherits_the_search_settings(commands, training_run, image_root):
    arguments = [f"ckpt={training_run[1]}", f"data.root={image_root / 'b.png'}"]
    commands.run_infer(*arguments, "out=out", "search.mirror=false")
    expected = commands.read_json(training_run[1], "summary.json")["settings"]["search"] | {"mirror": False}
    assert commands.read_json("out/summary.json")["settings"]["search"] == expected


def test_earlier_model_is_not_lost(commands, training_run):
    arguments, directory, _ = training_run
    shutil.copytree(directory, "run")
    assert "contains results" in commands.run_train(*arguments, "out=run").error
    assert "differs from that one in seed" in commands.run_train(*arguments, "out=run", "resume=true", "seed=1").error
    assert "another command" in commands.run_infer("ckpt=run", "out=run", "overwrite=true").error
    assert "(data.root)" in commands.run_train("data.root=run/figures", "out=run", "overwrite=true").error
    one_image = directory.parent / "images/1.tif"
    assert "too few images" in commands.run_train(f"data.root={one_image}", "out=run", "overwrite=true").error
    assert commands.read_files("run") == commands.read_files(directory)


def test_resume_keeps_the_model_unless_an_image_changed(commands, training_run):
    arguments, directory, _ = training_run
    shutil.copytree(directory, "run", ignore=shutil.ignore_patterns("metrics.json"))
    assert "Resuming with the saved model" in commands.run_train(*arguments, "out=run", "resume=true").stdout
    assert commands.read_json("run/metrics.json") == commands.read_json(directory, "metrics.json")
    shutil.copytree(directory.parent / "images", "images")
    content = bytearray(Path("images/1.tif").read_bytes())
    content[5000] ^= 255
    Path("images/1.tif").write_bytes(content)
    assert "1.tif has changed" in commands.run_train(*arguments, "data.root=images", "out=run", "resume=true").error


def test_evaluation_without_masks_is_refused_before_learning(commands, image_root):
    assert "needs ground-truth masks" in commands.run_train(f"data.root={image_root}", "evaluate=true").error


def test_refused_run_writes_a_report_and_keeps_an_earlier_model(commands, training_run, refused_model, monkeypatch):
    arguments, directory, _ = training_run
    rejected_models = [refused_model, None, None]

    def refuse_images(*_, **__):
        raise hcm_torch.NoObjectError("no common object", rejected_models.pop(0))

    monkeypatch.setattr(hcm_torch, "learn", refuse_images)
    for has_figures in (True, False):  # A refused run may be repeated without overwrite=true.
        assert "no common object" in commands.run_train(*arguments, "out=new").error
        assert "no common object" in Path("new/report.html").read_text(encoding="utf-8")
        assert Path("new/figures").exists() == has_figures and not Path("new/model.pt").exists()
    shutil.copytree(directory, "run")
    assert "no common object" in commands.run_train(*arguments, "out=run", "overwrite=true").error
    assert Path("run/refused/report.html").exists()
    assert commands.read_outputs(directory).items() < commands.read_outputs("run").items()


def test_forced_model_is_reported_by_both_commands(commands, training_run, refused_model, image_root, monkeypatch):
    monkeypatch.setattr(hcm_torch, "learn", lambda *_, **__: refused_model)
    results = {
        "run": commands.run_train(*training_run[0], "evaluate=false", "out=run"),
        "out": commands.run_infer("ckpt=run", f"data.root={image_root / 'b.png'}", "out=out"),
    }
    for directory, result in results.items():
        assert "forced with learn.refuse=false" in result.stderr
        assert commands.read_json(directory, "summary.json")["refusal"] == "no common object"
