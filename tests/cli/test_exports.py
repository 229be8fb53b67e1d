"""The exports and the review loop, through the commands."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from hcm_torch.data.demo import make_demo_image

EXPORTS = [f"export.{name}=true" for name in ("coco_polygons", "csv", "tps", "labelme", "yolo")]
IMAGE_NAMES = ["a.png", "b.png", "sub/c.png"]


@pytest.fixture(scope="module")
def arguments(checkpoint):
    return [f"ckpt={checkpoint}", "data=folder", "data.root=images", "landmarks=labels.tps", *EXPORTS]


@pytest.fixture(scope="module")
def project_template(commands, arguments, tmp_path_factory):
    """Three images, a TPS file that labels the first, and a finished run in `out`."""
    root = tmp_path_factory.mktemp("project")
    (root / "images/sub").mkdir(parents=True)
    for index, name in enumerate(IMAGE_NAMES):
        Image.fromarray(make_demo_image(index)[0]).save(root / "images" / name)
    mask = make_demo_image(0)[1]
    rows, columns = mask.nonzero()
    indices = rows.argmin(), columns.argmin(), columns.argmax()
    positions = [f"{columns[index]} {len(mask) - rows[index]}" for index in indices]
    (root / "labels.tps").write_text("\n".join(["LM=3", *positions, "IMAGE=a.png", "ID=0", "SCALE=0.5"]))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(root)
        result = commands.run_infer(*arguments, "out=out")
    assert result.status == 0, result.stderr
    return root


@pytest.fixture
def project(project_template, tmp_path):
    shutil.copytree(project_template, tmp_path, dirs_exist_ok=True)


def move_first_point(path):
    content = json.loads(Path(path).read_bytes())
    point = next(shape for shape in content["shapes"] if shape["shape_type"] == "point")["points"][0]
    point[0] += 1.5
    Path(path).write_text(json.dumps(content, indent=2))
    return point


def test_scale_from_the_tps_file_reaches_all_images(commands, project):
    with open("out/detections.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["image"] for row in rows] == IMAGE_NAMES
    assert [float(row["scaled_area"]) for row in rows] == [0.25 * int(row["area"]) for row in rows]
    assert Path("out/landmarks.tps").read_text().count("SCALE=0.5\n") == 3
    assert commands.read_json("out/summary.json")["landmark_names"] == ["1", "2", "3"]


def test_review_loop_keeps_and_uses_the_corrected_file(commands, arguments, project):
    assert "only unreviewed predictions" in commands.run_infer(*arguments, "landmarks=out/labelme", "out=other").error
    move_first_point("out/labelme/sub/c.json")
    expected = Path("out/labelme/sub/c.json").read_bytes()
    result = commands.run_infer(*arguments, "landmarks=labels.tps,out/labelme", "out=out", "overwrite=true")
    assert result.status == 0, result.stderr
    assert "3 landmarks from 2 labeled images" in result.stdout
    assert "Not used as labels: 2 predictions" in result.stdout
    assert Path("out/labelme/sub/c.json").read_bytes() == expected

    commands.run_infer(*arguments[:2], "data.root=images/a.png", "out=out", "overwrite=true")
    assert commands.read_files("out/labelme") == {"sub/c.json": expected}
    assert not Path("out/yolo").exists()


def test_resume_rebuilds_the_exports_with_new_options(commands, arguments, project):
    move_first_point("out/labelme/b.json")
    expected = Path("out/labelme/b.json").read_bytes()
    validation_names = set(commands.read_files("out/yolo/images/val"))
    options = ["export.seed=2", "export.scale=2"]
    result = commands.run_infer(*arguments, *options, "out=out", "resume=true")
    assert "Resuming after 3 images" in result.stdout
    assert Path("out/labelme/b.json").read_bytes() == expected
    assert set(commands.read_files("out/yolo/images/val")) != validation_names
    assert len(commands.read_files("out/yolo/images")) == 3
    assert Path("out/landmarks.tps").read_text().count("SCALE=2.0\n") == 3


@pytest.mark.parametrize("name", ["landmarks.tps", "yolo/pose/data.yaml"])
@pytest.mark.parametrize("mode", ["overwrite=true", "resume=true"])
def test_run_that_would_replace_an_edited_export_is_refused(commands, arguments, project, name, mode):
    with Path("out", name).open("a") as file:
        file.write("\n")
    expected = commands.read_files("out")
    assert f"{name} was edited" in commands.run_infer(*arguments, "out=out", mode).error
    assert commands.read_files("out") == expected


def test_merge_gives_the_same_exports_and_keeps_corrections(commands, arguments, project):
    for number in (1, 2):
        commands.run_infer(*arguments, f"shard={number}/2", f"out=shards/{number}")
    assert commands.run_merge("shards", "out=merged").status == 0
    assert commands.read_files("merged/yolo") == commands.read_files("out/yolo")
    assert commands.read_files("merged/labelme").keys() == commands.read_files("out/labelme").keys()
    for name in ("landmarks.tps", "detections.csv", "coco.json"):
        assert Path("merged", name).read_bytes() == Path("out", name).read_bytes()

    expected_point = move_first_point("shards/2/labelme/b.json")
    move_first_point("merged/labelme/a.json")
    expected = Path("merged/labelme/a.json").read_bytes()
    assert commands.run_merge("shards", "out=merged", "overwrite=true").status == 0
    assert Path("merged/labelme/a.json").read_bytes() == expected
    content = commands.read_json("merged/labelme/b.json")
    assert [expected_point] in [shape["points"] for shape in content["shapes"]]
    assert Path("merged/labelme", content["imagePath"]).samefile("images/b.png")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("export.voc=true", "are export.coco, export.csv, export.cutouts"),
        ("+export.voc=true", "export.tps, export.labelme, export.yolo"),
        ("export=yolo", "export.yolo"),
        ("export.tps=true", "needs labeled points"),
        ("export.scale=0", "expected a positive number"),
        ("classes=[]", "one entry for each component"),
        ("classes=[null]", "at least one name"),
    ],
)
def test_invalid_export_setting_is_refused(commands, checkpoint, argument, message):
    assert message in commands.run_infer(f"ckpt={checkpoint}", argument).error
