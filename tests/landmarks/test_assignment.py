from dataclasses import replace

import numpy as np
import pytest

from hcm_torch import HcmError
from hcm_torch.data.annotations import Annotation, LabeledPoint
from hcm_torch.data.demo import make_demo_image
from hcm_torch.data.image_io import read_image
from hcm_torch.landmarks.assignment import assign_points, make_reference_detector
from tests.api.samples import find_landmarks, make_scene


@pytest.fixture(scope="module")
def pair():
    """An image of two animals, and the landmarks of the left and of the right one."""
    image, masks = make_scene((640, 300), (20, 1, (10, 80)), (21, 1, (340, 80)))
    return image, [find_landmarks(mask) for mask in masks]


def assign_to_sides(model, annotation):
    """Return each labeled instance's points, by the half of the image in which the instance is."""
    detector = make_reference_detector(model.known, model.settings.search)
    assigned = assign_points(annotation, read_image(annotation.image), detector)
    return {
        "left" if labeled.instance.poses[0, 0, 2] < 0.5 else "right": {p.label: p.position for p in labeled.points}
        for labeled in assigned
    }


@pytest.mark.parametrize("group_ids", [("7", "3"), (None, None), ("0", None)])
def test_points_are_assigned_by_group_id_or_by_position(model, pair, group_ids):
    image, positions = pair
    points = [LabeledPoint(name, positions[k][name], group_ids[k]) for name in ("muzzle", "body") for k in (0, 1)]
    assigned = assign_to_sides(model, Annotation("pair", image, tuple(points)))
    assert assigned == {"left": positions[0], "right": positions[1]}


def test_distinct_labels_on_distant_instances_are_separated(model, pair):
    image, (left, right) = pair
    annotation = Annotation.from_positions("pair", image, {"a": left["body"], "b": right["body"]})
    assert assign_to_sides(model, annotation) == {"left": {"a": left["body"]}, "right": {"b": right["body"]}}


def test_ungrouped_point_joins_the_group_on_its_instance(model, pair):
    image, (left, _) = pair
    points = (LabeledPoint("muzzle", left["muzzle"], "1"), LabeledPoint("body", left["body"]))
    assert assign_to_sides(model, Annotation("pair", image, points)) == {"left": left}


def test_repeated_label_on_one_instance_is_refused(model, pair):
    image, (left, _) = pair
    points = (LabeledPoint("eye", left["muzzle"]), LabeledPoint("eye", left["body"]))
    with pytest.raises(HcmError, match="two points labeled 'eye'"):
        assign_to_sides(model, Annotation("pair", image, points))


def test_exif_reading_on_the_object_is_selected(model):
    image, (mask,) = make_scene((640, 300), (20, 1, (10, 80)))
    expected = find_landmarks(mask)
    correct = Annotation.from_positions("a", image, expected)
    rotated = Annotation.from_positions("a", image, {name: (640 - x, 300 - y) for name, (x, y) in expected.items()})
    assert assign_to_sides(model, replace(correct, exif_alternative=rotated)) == {"left": expected}
    assert assign_to_sides(model, replace(rotated, exif_alternative=correct)) == {"left": expected}


def test_two_exif_readings_on_the_object_are_refused(model):
    image, mask = make_demo_image(0)
    body = find_landmarks(mask)["body"]
    alternative = Annotation.from_positions("a", image, {"body": tuple(np.add(body, 5))})
    with pytest.raises(HcmError, match="EXIF"):
        assign_to_sides(
            model, replace(Annotation.from_positions("a", image, {"body": body}), exif_alternative=alternative)
        )
