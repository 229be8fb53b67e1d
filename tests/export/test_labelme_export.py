import base64
import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw

from hcm_torch.data.annotations import order_labels
from hcm_torch.data.landmark_files import read_landmark_files
from hcm_torch.errors import HcmError
from hcm_torch.export.labelme import write_labelme_files

NAMES = ["tip", "base"]


@pytest.fixture
def context(make_result, write_results):
    landmarks = {"base": (35.13, 26.0), "tip": (69.01, 50.57)}
    results = {
        "a.jpg": make_result((30, 20, 80, 60), (0, 0, 20, 10), landmarks=landmarks, landmark_errors={"tip": 1.26}),
        "sub/b.png": make_result((30, 20, 80, 60), landmarks=landmarks),
        "empty.jpg": make_result(),
        "bad.jpg": make_result(size=(0, 0), error="damaged"),
    }
    context = write_results(results, landmark_names=NAMES, class_names=["wing"])
    assert len(write_labelme_files(context)) == 3
    return context


@pytest.fixture
def directory(context):
    return context.output_directory / "labelme"


def save_as_labeling_tool(path, edit=lambda content: None):
    """Save `path` with the changes that LabelMe and X-AnyLabeling make to a file that the user did not edit."""
    content = json.loads(path.read_bytes())
    content["version"] = "6.0.0"
    content["imageData"] = base64.b64encode((path.parent / content["imagePath"]).read_bytes()).decode()
    content["imagePath"] = content["imagePath"].replace("/", "\\")
    content["flags"]["from the user's configuration"] = False
    for shape in content["shapes"]:
        shape |= {"points": np.float32(shape["points"]).tolist(), "mask": None, "difficult": False}
    edit(content)
    path.write_text(json.dumps(content, indent=2, sort_keys=True), newline="\r\n")


def move_point(content):
    content["shapes"][1]["points"][0][0] += 0.25


def confirm_file(content):
    content["flags"]["confirmed"] = True


def move_vertex(content):
    content["shapes"][0]["points"][0][0] += 1


def add_description(content):
    content["shapes"][0]["description"] = "damaged"


def test_shapes_are_grouped_by_instance(context, directory):
    content = json.loads((directory / "a.json").read_bytes())
    assert (directory / content["imagePath"]).samefile(context.image_root / "a.jpg")
    assert [content["imageWidth"], content["imageHeight"], content["imageData"]] == [80, 60, None]
    assert [(shape["label"], shape["shape_type"], shape["group_id"]) for shape in content["shapes"]] == [
        (label, shape_type, group_id)
        for group_id in (1, 2)
        for label, shape_type in [("wing", "polygon"), ("tip", "point"), ("base", "point")]
    ]
    assert content["shapes"][1]["description"] == "expected error 1.3 px"
    mask = Image.new("1", (80, 60))
    ImageDraw.Draw(mask).polygon([tuple(point) for point in content["shapes"][0]["points"]], 1)
    assert mask.getbbox() == (30, 20, 80, 60)


@pytest.mark.parametrize("edit", [lambda content: None, move_vertex, add_description])
def test_unchanged_points_are_not_labels(directory, edit):
    save_as_labeling_tool(directory / "a.json", edit)
    with pytest.raises(HcmError, match=r"only unreviewed predictions \(3\)"):
        read_landmark_files([directory])


@pytest.mark.parametrize(("edit", "x"), [(move_point, 69.26), (confirm_file, 69.01)])
def test_changed_or_confirmed_file_is_a_label(context, directory, edit, x):
    save_as_labeling_tool(directory / "sub/b.json", edit)
    files = read_landmark_files([directory])
    (annotation,) = files.annotations
    assert annotation.image.samefile(context.image_root / "sub/b.png")
    assert annotation.points[0].position == pytest.approx((x, 50.57))
    assert files.prediction_count == 2


@pytest.mark.parametrize(
    "edit", [move_point, confirm_file, move_vertex, add_description, lambda content: content.clear()]
)
def test_edited_file_is_not_overwritten(context, directory, edit):
    save_as_labeling_tool(directory / "a.json", edit)
    save_as_labeling_tool(directory / "empty.json")
    expected = (directory / "a.json").read_bytes()
    assert write_labelme_files(context) == [directory / "sub/b.json", directory / "empty.json"]
    assert (directory / "a.json").read_bytes() == expected


def test_redrawn_point_keeps_its_index_in_a_moved_file(directory, tmp_path):
    def redraw_first_point(content):
        move_point(content)
        content["shapes"].append(content["shapes"].pop(1))
        content["imageData"] = None

    save_as_labeling_tool(directory / "sub/b.json", redraw_first_point)
    (tmp_path / "w/x/y/z").mkdir(parents=True)
    moved_path = shutil.move(directory / "sub/b.json", tmp_path / "w/x/y/z")
    assert order_labels(read_landmark_files([moved_path]).annotations) == NAMES


def test_review_replaces_the_original_reference_of_its_image(context, directory, tmp_path):
    point = {"label": "tip", "points": [[1, 2]], "shape_type": "point"}
    for name in ("a.jpg", "empty.jpg"):
        (tmp_path / f"{name}.json").write_text(json.dumps({"shapes": [point], "imagePath": f"images/{name}"}))
    save_as_labeling_tool(directory / "a.json", move_point)
    save_as_labeling_tool(directory / "empty.json", confirm_file)
    annotations = read_landmark_files([directory, tmp_path / "a.jpg.json", tmp_path / "empty.jpg.json"]).annotations
    assert [annotation.name for annotation in annotations] == [
        str(tmp_path / "empty.jpg.json"),
        str(directory / "a.json"),
    ]
