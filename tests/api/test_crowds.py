"""Many instances, and objects that are small in their image."""

import numpy as np
import pytest
from PIL import Image

from hcm_torch import SearchSettings
from tests.api.samples import compute_iou, make_scene


def match_instances(result, masks):
    """Return the best IoU of each of `masks` with an instance of `result`."""
    labels = [np.bincount(result.instances[mask], minlength=2)[1:].argmax() + 1 for mask in masks]
    return np.array([compute_iou(result.instances == label, mask) for label, mask in zip(labels, masks, strict=True)])


def test_every_instance_of_a_crowd_is_reported(model, device):
    placements = [(20 + index % 4, 0.6, (10 + 200 * (index % 6), 10 + 160 * (index // 6))) for index in range(18)]
    image, masks = make_scene((1220, 500), *placements)
    result = model.to(device).detect(image)
    scores = [detection.score for detection in result.detections]
    assert (len(scores), result.warnings) == (18, ())
    assert scores == sorted(scores, reverse=True)
    assert match_instances(result, masks).min() > 0.6
    boxes = [Image.fromarray(result.instances == label).getbbox() for label in range(1, 19)]
    assert [detection.box for detection in result.detections] == boxes


@pytest.mark.parametrize(
    ("search", "expected_count", "has_warning"),
    [
        (SearchSettings(count=2), 2, False),
        (SearchSettings(max_detections=2), 2, True),
        (SearchSettings(max_detections=3), 3, False),
    ],
)
def test_only_exceeding_max_detections_gives_a_warning(model, search, expected_count, has_warning):
    image, _ = make_scene((720, 420), (20, 1, (10, 200)), (21, 0.9, (450, 210)), (23, 0.8, (260, 20)))
    result = model.detect(image, search)
    assert len(result.detections) == expected_count
    assert any("search.max_detections=2" in warning for warning in result.warnings) == has_warning


@pytest.mark.parametrize(("size", "corner"), [((2400, 1600), (2100, 1350)), ((2400, 260), (1090, 30))])
def test_object_of_a_twelfth_of_the_longer_side_is_found_by_default(model, size, corner):
    """The second image is a panorama, in which the object is on the border between two tiles' cores."""
    image, masks = make_scene(size, (20, 1, corner))
    assert np.ptp(np.nonzero(masks[0])[1]) < size[0] / 10
    result = model.detect(image)
    assert len(result.detections) == 1
    assert match_instances(result, masks)[0] > 0.75


def test_explicit_size_limits_are_fractions_of_the_longer_side(model):
    image, masks = make_scene((700, 400), (20, 0.3, (20, 300)), (21, 1.5, (300, 50)))
    for search, expected in (
        (SearchSettings(smallest=0.2), [False, True]),
        (SearchSettings(smallest=0.08), [True, True]),
        (SearchSettings(smallest=0.08, max_object_size=0.15), [True, False]),
    ):
        assert (match_instances(model.detect(image, search), masks) > 0.5).tolist() == expected


def test_small_object_is_found_beside_a_large_one(model):
    image, masks = make_scene((900, 560), (20, 0.6, (10, 440)), (21, 3.2, (200, 20)))
    assert np.ptp(np.nonzero(masks[1])[1]) > 0.55 * 900
    assert match_instances(model.detect(image), masks).min() > 0.5


def test_touching_instances_get_separate_masks(model):
    _, (mask,) = make_scene((700, 260), (20, 1, (100, 30)))
    offset = round(0.85 * np.ptp(np.nonzero(mask)[1]))
    image, masks = make_scene((700, 260), (20, 1, (100, 30)), (20, 1, (100 + offset, 30)))
    result = model.detect(image)
    assert len(result.detections) == 2
    assert match_instances(result, masks).min() > 0.7
