import csv
from pathlib import Path

import pytest
from PIL import Image

from hcm_torch.data.demo import make_demo_image


@pytest.fixture
def arguments(mixture_checkpoint):
    """An inference run on an image and its mirror image, which are of different components."""
    for directory, pixels in zip(("images", "masks"), make_demo_image(20), strict=True):
        Path(directory).mkdir()
        Image.fromarray(pixels).save(f"{directory}/a.png")
        Image.fromarray(pixels[:, ::-1]).save(f"{directory}/b.png")
    return [f"ckpt={mixture_checkpoint}", "data=folder", "data.root=images", "data.masks=masks"]


def test_class_names_reach_every_output(commands, arguments):
    names = ["doe", "épaule"]
    exports = [f"export.{kind}=true" for kind in ("coco", "csv", "labelme", "yolo")]
    result = commands.run_infer(*arguments, *exports, "classes=[doe,épaule]", "out=out")
    assert "Detections by class: 1 doe, 1 épaule" in result.stdout
    detections = [detection for row in commands.read_rows("out") for detection in row["detections"]]
    components = [detection["component"] for detection in detections]
    expected = [names[component] for component in components]
    assert sorted(components) == [0, 1]
    assert [detection["class"] for detection in detections] == expected
    for detection in detections:
        leaves = detection["leaves"]
        halves = [leaves[: len(leaves) // 2], leaves[len(leaves) // 2 :]]
        assert [any(half) for half in halves] == [index == detection["component"] for index in range(2)]
    with open("out/detections.csv", encoding="utf-8-sig") as file:
        assert [record["class"] for record in csv.DictReader(file)] == expected
    coco = commands.read_json("out/coco.json")
    assert [category["name"] for category in coco["categories"]] == names
    assert [annotation["category_id"] - 1 for annotation in coco["annotations"]] == components
    assert [commands.read_json(f"out/labelme/{stem}.json")["shapes"][0]["label"] for stem in "ab"] == expected
    assert '1: "épaule"' in Path("out/yolo/data.yaml").read_text(encoding="utf-8")
    assert [int(next(Path("out/yolo/labels").rglob(f"{stem}.txt")).read_text()[0]) for stem in "ab"] == components
    assert [commands.read_json("out/metrics.json")["classes"][name]["photos"] for name in names] == [1, 1]
    assert "classes" in commands.run_infer(*arguments, "classes=[doe,doe]", "out=out", "resume=true").error


def test_shards_with_a_dropped_component_merge_only_under_equal_classes(commands, arguments):
    for number in (1, 2):
        commands.run_infer(*arguments, "classes=[null,doe]", f"shard={number}/2", f"out=shards/{number}")
    assert commands.run_merge("shards", "out=merged").status == 0
    assert commands.read_json("merged/summary.json")["class_counts"] == {"doe": 1}
    commands.run_infer(*arguments, "classes=doe,null", "shard=2/2", "out=shards/2", "overwrite=true")
    assert "classes" in commands.run_merge("shards", "out=other").error
