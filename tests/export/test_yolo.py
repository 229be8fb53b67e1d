"""The data sets are read back as Ultralytics documents them, with PyYAML and Pillow."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from hcm_torch.errors import HcmError
from hcm_torch.export.context import ExportContext
from hcm_torch.export.labelme import write_labelme_files
from hcm_torch.export.yolo import assign_splits, write_yolo_dataset


def read_dataset(directory):
    """Return data.yaml, and the label rows by image path."""
    config = yaml.safe_load((directory / "data.yaml").read_text(encoding="utf-8"))
    labels = {}
    for split in ("train", "val"):
        image_paths = list((directory / config[split]).rglob("*.*"))
        assert image_paths
        for image_path in image_paths:
            label_path = Path("/labels/".join(image_path.as_posix().rsplit("/images/", 1))).with_suffix(".txt")
            labels[image_path] = [np.array(line.split(), float) for line in label_path.read_text().splitlines()]
    return config, labels


def index_by_name(labels):
    return {path.name: rows for path, rows in labels.items()}


def compute_box(segment_row):
    vertices = segment_row[1:].reshape(-1, 2) * [80, 60]
    return [*vertices.min(0), *vertices.max(0)]


def test_segmentation_and_pose_labels(make_result, write_results):
    landmarks = {"base": (40, 30), "outside": (81, 5), "tip": (20, 45)}
    results = {
        "images/a.jpg": make_result((30, 20, 80, 60), (0, 0, 20, 10), landmarks=landmarks),
        "images/a.png": make_result((1, 2, 13, 14)),
        "empty.jpg": make_result(),
        "bad.jpg": make_result(size=(0, 0), error="damaged"),
    }
    names = ["tip", "no", "outside", "base"]
    context = write_results(results, landmark_names=names, class_names=['é: "wing" 🦋'])
    paths = write_yolo_dataset(context)
    root = context.output_directory / "yolo"
    assert sorted(paths) == sorted(path for path in root.rglob("*") if path.is_file())

    config, labels = read_dataset(root)
    labels = index_by_name(labels)
    assert config == {"train": "images/train", "val": "images/val", "names": {0: 'é: "wing" 🦋'}}
    assert {name: len(rows) for name, rows in labels.items()} == {
        "images_a.jpg.jpg": 2,
        "images_a.png.png": 1,
        "empty.jpg": 0,
    }
    assert compute_box(labels["images_a.jpg.jpg"][0]) == pytest.approx([30, 20, 80, 60], abs=0.01)

    config, labels = read_dataset(root / "pose")
    assert config["kpt_shape"] == [4, 3]
    assert config["kpt_names"] == {0: names}
    expected = [0, 55 / 80, 40 / 60, 50 / 80, 40 / 60, 0.25, 0.75, 2, 0, 0, 0, 0, 0, 0, 0.5, 0.5, 2]
    assert index_by_name(labels)["images_a.jpg.jpg"][0] == pytest.approx(expected, abs=1e-5)


def test_images_are_upright_8_bit_files(make_result, write_results, tmp_path):
    directory = tmp_path / "images"
    directory.mkdir()
    ramp = np.tile(np.linspace(0, 255, 80), (60, 1))
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(ramp.astype(np.uint8)).transpose(Image.Transpose.ROTATE_90).save(directory / "exif.jpg", exif=exif)
    Image.fromarray((ramp * 257).astype(np.uint16)).save(directory / "deep.png")
    Image.fromarray(ramp.astype(np.uint8)).save(directory / "other.gif")
    Image.fromarray(ramp.astype(np.uint8)).save(directory / "plain.jpg")
    context = write_results({path.name: make_result((0, 0, 9, 9)) for path in directory.iterdir()})
    write_yolo_dataset(context)
    paths = {path.name: path for path in read_dataset(context.output_directory / "yolo")[1]}
    assert sorted(paths) == ["deep.png", "exif.jpg", "other.png", "plain.jpg"]
    assert paths["plain.jpg"].read_bytes() == (directory / "plain.jpg").read_bytes()
    assert not (context.output_directory / "yolo/pose").exists()
    for path in paths.values():
        with Image.open(path) as image:
            assert image.size == ImageOps.exif_transpose(image).size == (80, 60)
            assert np.abs(np.array(image.convert("L")) - ramp).max() < 8


def test_corrections_in_labelme_replace_the_predictions(make_result, write_results):
    result = make_result((30, 20, 80, 60), (0, 0, 20, 10), landmarks={"tip": (40, 30)})
    context = write_results({"a.jpg": result}, landmark_names=["tip"])
    (path,) = write_labelme_files(context)
    content = json.loads(path.read_bytes())
    content["shapes"][2:] = [
        {"label": "object", "shape_type": "rectangle", "points": [[4, 30], [20, 54]], "group_id": None},
        {"label": "tip", "shape_type": "point", "points": [[8, 45]], "group_id": None},
    ]
    path.write_text(json.dumps(content))
    write_yolo_dataset(context)
    (segments,) = read_dataset(context.output_directory / "yolo")[1].values()
    assert np.allclose([compute_box(row) for row in segments], [[30, 20, 80, 60], [4, 30, 20, 54]], atol=0.01)
    (poses,) = read_dataset(context.output_directory / "yolo/pose")[1].values()
    assert [row[5:].tolist() for row in poses] == [[0.5, 0.5, 2], [0.1, 0.75, 2]]

    content["shapes"][2]["shape_type"] = "circle"
    path.write_text(json.dumps(content))
    with pytest.raises(HcmError, match=r"a\.json.*circle"):
        write_yolo_dataset(context)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(2, 60), st.integers(0, 60), st.integers(0, 9))
def test_split_is_stratified_and_independent_of_order(detected_count, empty_count, seed):
    has_detections = {f"{index}.jpg": index < detected_count for index in range(detected_count + empty_count)}
    splits = assign_splits(has_detections, seed)
    assert splits == assign_splits(dict(reversed(has_detections.items())), seed)
    assert list(splits.values())[:detected_count].count("val") == max(round(0.2 * detected_count), 1)


def test_split_depends_on_the_seed():
    has_detections = {f"{index}.jpg": True for index in range(50)}
    assert assign_splits(has_detections, 0) != assign_splits(has_detections, 1)


def test_components_with_equal_names_share_a_class():
    context = ExportContext(Path(), Path(), class_names=["nut", "bolt", "nut"])
    assert context.classes == ["nut", "bolt"]
    assert [context.get_class_index({"component": index}) for index in range(3)] == [0, 1, 0]


def test_corrections_of_another_image_with_the_same_name_are_refused(make_result, write_results, tmp_path):
    context = write_results({"a.jpg": make_result((30, 20, 80, 60))})
    (path,) = write_labelme_files(context)
    path.write_text(path.read_text().replace('"confirmed": false', '"confirmed": true'))
    Image.new("RGB", (80, 60)).save(tmp_path / "a.jpg")
    with pytest.raises(HcmError, match="they belong to"):
        write_yolo_dataset(ExportContext(context.output_directory, tmp_path))
