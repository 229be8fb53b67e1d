import pytest

from hcm_torch.data.landmark_files import read_landmark_files
from hcm_torch.errors import HcmError
from hcm_torch.export.tps import write_tps

NAMES = ["tip", "base"]
LANDMARKS = {"base": (5.25, 6.0), "tip": (9.0, 50.5)}


def read_lines(path):
    return [line for line in path.read_bytes().decode().split("\r\n") if not line.startswith("COMMENT=")]


def test_records_have_labeling_order_and_a_bottom_left_origin(make_result, write_results):
    results = {
        "a.jpg": make_result((0, 0, 9, 9), landmarks=LANDMARKS),
        "empty.jpg": make_result(),
        "b/c.jpg": make_result((0, 0, 9, 9), landmarks={"base": (1, 2)}),
    }
    assert read_lines(write_tps(write_results(results, landmark_names=NAMES, default_scale=1e-5))) == [
        *["LM=2", "9.00000 9.50000", "5.25000 54.00000", "IMAGE=a.jpg", "ID=1", "SCALE=0.00001"],
        *["LM=2", "-1.00000 -1.00000", "1.00000 58.00000", "IMAGE=b/c.jpg", "ID=2", "SCALE=0.00001"],
        "",
    ]


def test_scale_is_on_all_records_or_none(make_result, write_results):
    results = dict.fromkeys(["a.jpg", "b.jpg"], make_result((0, 0, 9, 9), landmarks=LANDMARKS))
    assert "SCALE" not in write_tps(write_results(results, landmark_names=NAMES, image_scales={"a.jpg": 2})).read_text()


def test_image_name_contains_no_keyword(make_result, write_results):
    results = {"SCALE_LM=3_IDA\n.jpg": make_result((0, 0, 9, 9), landmarks=LANDMARKS)}
    assert "IMAGE=scale_lm_3_idA_.jpg" in read_lines(write_tps(write_results(results, landmark_names=NAMES)))


def test_only_given_and_edited_records_are_read_back_as_labels(make_result, write_results):
    predicted = make_result((0, 0, 9, 9), landmarks=LANDMARKS)
    context = write_results({"a.jpg": predicted}, landmark_names=NAMES)
    with pytest.raises(HcmError, match="only unreviewed predictions"):
        read_landmark_files([write_tps(context)], context.image_root)

    given = make_result((0, 0, 9, 9), landmarks=LANDMARKS, given_landmarks=tuple(NAMES))
    path = write_tps(write_results({"a.jpg": predicted, "b.jpg": predicted, "ID7.jpg": given}, landmark_names=NAMES))
    path.write_text(path.read_text().replace("9.00000 9.50000", "12 10", 1))
    files = read_landmark_files([path], context.image_root)
    assert files.prediction_count == 1
    assert {
        annotation.image.name: [point.position for point in annotation.points] for annotation in files.annotations
    } == {
        "a.jpg": [(12, 50), (5.25, 6)],
        "ID7.jpg": [(9, 50.5), (5.25, 6)],
    }
