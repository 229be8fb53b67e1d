import math

import numpy as np
import pytest
from PIL import Image

import hcm_torch
from hcm_torch import HcmError
from hcm_torch.data.annotations import Annotation, LabeledPoint
from hcm_torch.data.demo import make_demo_image
from tests.api.samples import find_landmarks, make_annotation, make_images, make_scene, make_scenery, write_labelme_file


def get_true_positions(index):
    return find_landmarks(make_demo_image(index)[1])


def make_modified_annotation(index, **overrides):
    return Annotation.from_positions(f"demo {index}", make_demo_image(index)[0], get_true_positions(index) | overrides)


@pytest.fixture(scope="module")
def landmarks(checkpoint):
    """Landmarks from demo image 0 alone."""
    return hcm_torch.load(checkpoint).landmarks(make_annotation(0))


def test_points_of_one_file_are_transferred_to_other_images(model, tmp_path, device):
    landmarks = model.to(device).landmarks(write_labelme_file(tmp_path, 0))
    assert (landmarks.names, landmarks.errors, landmarks.warnings) == (["muzzle", "body"], {}, ())
    detections = [result.detections[0] for result in model.detect(make_images(6, 20), landmarks=landmarks)]
    for name in landmarks.names:
        errors = [math.dist(item.landmarks[name], get_true_positions(i)[name]) for i, item in enumerate(detections, 20)]
        assert np.median(errors) < 8, name  # The animals are about 230 pixels long.
    assert [detection.given_landmarks for detection in detections] == [()] * 6


def test_prediction_on_a_copy_of_the_reference_is_accurate_at_any_size_and_mirrored(model, landmarks):
    image = Image.fromarray(*make_images(1))
    x, y = get_true_positions(0)["muzzle"]
    queries = [image.resize((1600, 1200)), image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), *make_images(1, 20)]
    large, mirrored, other = (result.detections[0] for result in model.detect(queries, landmarks=landmarks))
    assert math.dist(large.landmarks["muzzle"], (5 * x, 5 * y)) < 5 * 1.5
    assert math.dist(mirrored.landmarks["muzzle"], (320 - x, y)) < 1.5
    assert large.landmark_errors["muzzle"] == pytest.approx(5 * mirrored.landmark_errors["muzzle"], rel=0.4)
    assert mirrored.landmark_scores["muzzle"] > other.landmark_scores["muzzle"]
    assert mirrored.landmark_errors["muzzle"] < other.landmark_errors["muzzle"]


def test_labeled_image_gets_exactly_its_points_under_any_name_and_encoding(model, landmarks, tmp_path):
    Image.fromarray(*make_images(1)).save(tmp_path / "renamed.jpg", quality=90)
    detection = model.detect(tmp_path / "renamed.jpg", landmarks=landmarks).detections[0]
    assert detection.landmarks == get_true_positions(0)
    assert detection.given_landmarks == ("muzzle", "body")
    assert detection.landmark_errors == {"muzzle": 0, "body": 0}


def test_prediction_just_outside_the_image_is_clamped_and_one_far_outside_is_omitted(model, landmarks):
    (image,) = make_images(1)
    positions = get_true_positions(0)
    x = positions["muzzle"][0]
    if x < positions["body"][0]:
        image = image[:, ::-1]
        x = 320 - x
    near, far = (model.detect(image[:, : int(x) - cut], None, landmarks).detections[0].landmarks for cut in (8, 45))
    assert near["muzzle"][0] == pytest.approx(int(x) - 8, abs=2)
    assert list(far) == ["body"]


def test_references_may_lack_landmarks(model, tmp_path):
    muzzle, belly = get_true_positions(2).values()
    partial = Annotation.from_positions("third", *make_images(1, 2), {"muzzle": muzzle, "belly": belly})
    landmarks = model.landmarks([make_annotation(0), partial, str(write_labelme_file(tmp_path, 1))])
    assert landmarks.names == ["muzzle", "body", "belly"]
    assert list(landmarks.errors) == ["muzzle", "body"]
    assert all(0 < error < 15 for error in landmarks.errors.values())
    assert landmarks.warnings == ()
    detection = model.detect(*make_images(1, 2), landmarks=landmarks).detections[0]
    assert detection.given_landmarks == ("muzzle", "belly")
    assert math.dist(detection.landmarks["body"], belly) < 15
    assert detection.landmark_errors["body"] > 0


def test_reference_with_swapped_labels_is_named_and_not_learned_from(model):
    muzzle, body = get_true_positions(1).values()
    landmarks = model.landmarks(
        [make_annotation(0), make_modified_annotation(1, muzzle=body, body=muzzle), make_annotation(2)]
    )
    assert landmarks.warnings == (
        "the labels of demo 1 disagree with the other references: 'muzzle' and 'body' appear to be swapped",
    )
    detection = model.detect(*make_images(1, 20), landmarks=landmarks).detections[0]
    assert math.dist(detection.landmarks["muzzle"], get_true_positions(20)["muzzle"]) < 8


def test_wrong_label_in_one_of_two_references_is_reported_for_both(model):
    landmarks = model.landmarks([make_annotation(0), make_modified_annotation(1, muzzle=get_true_positions(1)["body"])])
    assert landmarks.errors["muzzle"] > 50 > 20 > landmarks.errors["body"]
    assert ["'muzzle' at" in message for message in landmarks.warnings] == [True, True]


def test_only_the_labeled_instances_of_an_image_get_given_points(model):
    image, masks = make_scene((640, 300), (20, 1, (10, 80)), (21, 1, (340, 80)))
    positions = [find_landmarks(mask) for mask in masks]
    groups = [tuple(LabeledPoint(name, xy, str(k)) for name, xy in positions[k].items()) for k in (0, 1)]
    for points, expected in (groups[1], [False, True]), (groups[0] + groups[1], [True, True]):
        result = model.detect(image, landmarks=model.landmarks(Annotation("pair", image, points)))
        detections = sorted(result.detections, key=lambda detection: detection.box)
        assert [bool(detection.given_landmarks) for detection in detections] == expected
        assert detections[1].landmarks == positions[1]
        assert math.dist(detections[0].landmarks["muzzle"], positions[0]["muzzle"]) < 15


def test_labels_that_are_on_no_object_are_refused(model):
    with pytest.raises(HcmError, match=r"not found .*empty\.json"):
        model.landmarks(Annotation.from_positions("empty.json", make_scenery(0), {"muzzle": (50, 50)}))
    image, _ = make_scene((800, 300), (20, 1, (10, 80)))
    with pytest.raises(HcmError, match="not where the points are"):
        model.landmarks(Annotation.from_positions("distant", image, {"muzzle": (780, 20)}))
    with pytest.raises(HcmError, match="differ only in case"):
        model.landmarks([make_annotation(0), Annotation.from_positions("other", *make_images(1), {"Muzzle": (50, 50)})])
    with pytest.raises(HcmError, match="at least one"):
        model.landmarks([])
