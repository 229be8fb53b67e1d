import base64
import json

import numpy as np
import pytest
from PIL import Image

from hcm_torch.data.annotations import LabeledPoint
from hcm_torch.data.image_io import read_image
from hcm_torch.data.labelme import read_labelme
from hcm_torch.errors import HcmError
from tests.data.helpers import make_stored_image, save_image

POINTS = (LabeledPoint("museau é", (12.5, 30.0)), LabeledPoint("0", (100.0, 7.25)))


def make_point(label, position, group_id=None):
    return {"label": label, "points": [position], "group_id": group_id, "shape_type": "point", "flags": {}}


@pytest.fixture
def write_labelme(tmp_path, image):
    save_image(tmp_path / "images/café.png", image)

    def write_file(encoding="utf-8", **overrides):
        polygon = {"label": "body", "points": [[1, 1], [9, 1], [9, 9]], "shape_type": "polygon"}
        shapes = [make_point("museau é", [12.5, 30]), polygon, make_point("0", [100, 7.25])]
        content = {"version": "5.4.1", "flags": {}, "shapes": shapes, "imagePath": "café.png", "imageData": None}
        text = json.dumps(content | {"imageHeight": 240, "imageWidth": 320} | overrides, ensure_ascii=False, indent=2)
        path = tmp_path / "images/a.json"
        path.write_text(text, encoding=encoding, newline="\r\n")
        return path

    return write_file


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"encoding": "utf-8-sig"},
        {"encoding": "utf-16"},
        {"imagePath": "..\\images\\café.png"},
        {"imagePath": "C:\\Users\\me\\Pictures\\café.png"},
        {"imagePath": "/missing/cafe\u0301.png"},
        {"imageWidth": None, "imageHeight": None},
        {"imageWidth": -1, "imageHeight": -1},
        {"imageWidth": "320", "imageHeight": 240.0},
        {"shapes": [make_point("museau\u00a0 e\u0301 ", ["12.5", "30"], ""), make_point(0, [100, 7.25])]},
    ],
)
def test_file_variants_give_the_same_annotation(write_labelme, image, overrides):
    annotation = read_labelme(write_labelme(**overrides))
    assert annotation.points == POINTS
    assert annotation.exif_alternative is None
    assert np.array_equal(read_image(annotation.image).pixels, image)


def test_embedded_data_takes_precedence_over_the_path(write_labelme, image, tmp_path):
    embedded = image.rotate(180)
    image_data = base64.b64encode(save_image(tmp_path / "embedded.png", embedded).read_bytes()).decode()
    assert np.array_equal(read_image(read_labelme(write_labelme(imageData=image_data)).image).pixels, embedded)


def test_points_are_grouped_by_id_in_labeling_order(write_labelme):
    labels_and_ids = [("eye", 1), ("eye", 0), ("eye", None), ("hip", "0"), ("eye", None), ("hip", 1.0)]
    shapes = [make_point(label, [x, 0], group_id) for x, (label, group_id) in enumerate(labels_and_ids)]
    groups = read_labelme(write_labelme(shapes=shapes)).point_groups
    assert [[point.position[0] for point in group] for group in groups] == [[0, 5], [1, 3], [2, 4]]


def test_a_point_just_outside_the_image_is_kept(write_labelme):
    annotation = read_labelme(write_labelme(shapes=[make_point("hoof", [-12, 260])]))
    assert annotation.points[0].position == (-12, 260)


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("size", [(40, 30), (40, 40)])
@pytest.mark.parametrize("source", ["a.png", "a.tif", "embedded"])
def test_points_in_the_stored_frame_are_mapped_to_the_displayed_frame(
    write_labelme, tmp_path, orientation, size, source
):
    displayed = Image.new("L", size)
    displayed.putpixel((7, 4), 255)
    stored, exif = make_stored_image(displayed, orientation)
    path = save_image(tmp_path / "images" / source.replace("embedded", "b.png"), stored, exif=exif)
    left, top, _, _ = stored.getbbox()
    annotation = read_labelme(
        write_labelme(
            shapes=[make_point("dot", [left + 0.5, top + 0.5])],
            imagePath=path.name,
            imageData=base64.b64encode(path.read_bytes()).decode() if source == "embedded" else None,
            imageWidth=stored.width,
            imageHeight=stored.height,
        )
    )
    if stored.size == size:
        assert annotation.points[0].position == (left + 0.5, top + 0.5)
        assert annotation.exif_alternative.points[0].position == (7.5, 4.5)
    else:
        assert annotation.points[0].position == (7.5, 4.5)
        assert annotation.exif_alternative is None


def test_the_displayed_size_identifies_the_displayed_frame(write_labelme, image, tmp_path):
    stored, exif = make_stored_image(image, 6)
    save_image(tmp_path / "images/a.jpg", stored, exif=exif)
    annotation = read_labelme(write_labelme(imagePath="a.jpg"))
    assert annotation.points == POINTS
    assert annotation.exif_alternative is None


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"encoding": "cp1252"}, "save it as UTF-8"),
        ({"shapes": None}, "not a LabelMe file"),
        ({"shapes": []}, "no points"),
        ({"shapes": [{"shape_type": "circle"}]}, "only shapes of type 'circle'"),
        ({"shapes": [make_point("eye\0", [1, 2])]}, "control character"),
        ({"shapes": [3]}, "shape 1"),
        ({"shapes": [make_point("", [1, 2])]}, "without a label"),
        ({"shapes": [make_point("eye", [1, 2], 0), make_point("eye", [3, 4], 0)]}, "group_id 0 are labeled 'eye'"),
        ({"shapes": [make_point("eye", [1, None])]}, "'eye' must be"),
        ({"shapes": [make_point("eye", [1, float("nan")])]}, "'eye' must be"),
        ({"shapes": [make_point("eye", [900, 20])]}, "'eye' .* more than 80 pixels outside"),
        ({"imagePath": "missing.jpg"}, "put missing.jpg in"),
        ({"imagePath": None}, "neither"),
        ({"imageData": "abcde"}, "not base64"),
        ({"imageData": "abcd"}, "not an image"),
        ({"imageWidth": [320]}, "must be numbers"),
        ({"imageWidth": 640, "imageHeight": 480}, "640 x 480, but .* is 320 x 240"),
        ({"imageWidth": 240, "imageHeight": 320}, "240 x 320, but .* is 320 x 240"),
    ],
)
def test_errors_name_the_file_and_the_reason(write_labelme, overrides, reason):
    with pytest.raises(HcmError, match=f"a.json.*{reason}"):
        read_labelme(write_labelme(**overrides))


def test_missing_and_truncated_files(tmp_path):
    with pytest.raises(HcmError, match="No such file"):
        read_labelme(tmp_path / "a.json")
    (tmp_path / "a.json").write_text('{"shapes": [')
    with pytest.raises(HcmError, match="not valid JSON"):
        read_labelme(tmp_path / "a.json")


def test_point_with_a_misspelled_shape_type_is_not_dropped_silently(tmp_path):
    shapes = [{"label": "a", "points": [[1, 2]], "shape_type": shape_type} for shape_type in ("point", "Point")]
    (tmp_path / "a.json").write_text(json.dumps({"shapes": shapes}))
    with pytest.raises(HcmError, match="shape 2 has the shape_type 'Point'"):
        read_labelme(tmp_path / "a.json")
