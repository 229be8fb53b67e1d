import json
from types import SimpleNamespace

import numpy as np
import pytest

from hcm_torch.errors import PhotoError
from hcm_torch.evaluation.metrics import score_image, summarize_metrics


def draw_boxes(*boxes, size=(80, 60)):
    ids = np.zeros(size[::-1], np.int8)
    for instance_id, (left, top, right, bottom) in enumerate(boxes, 1):
        ids[top:bottom, left:right] = instance_id
    return ids


def make_result(*boxes, size=(80, 60), error=None):
    """The fields of a `Result` that are scored, for detections that fill `boxes`."""
    detections = [SimpleNamespace(box=box) for box in boxes]
    mask = draw_boxes(*boxes, size=size) > 0
    return SimpleNamespace(width=size[0], height=size[1], detections=detections, mask=mask, error=error)


def test_scores_are_computed_at_the_ground_truth_resolution():
    ground_truth = draw_boxes((10, 5, 20, 15), size=(40, 30))
    metrics = score_image(make_result((20, 10, 40, 26)), ground_truth)  # 80 of the 100 foreground pixels.
    expected = {"accuracy": 1 - 20 / 1200, "iou": 0.8, "objects": 1, "hits": 1}
    assert json.loads(json.dumps(metrics)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("boxes", "hit_count"),
    [
        ([(0, 0, 20, 10)], 1),  # An IoU of exactly 0.5.
        ([(0, 0, 20, 9)], 0),
        ([(0, 0, 20, 20), (0, 0, 20, 19)], 1),  # A duplicate detection.
        ([(40, 30, 60, 50), (0, 0, 20, 20)], 2),
    ],
)
def test_each_true_box_is_matched_at_most_once(boxes, hit_count):
    metrics = score_image(make_result(*boxes), 7 * draw_boxes((0, 0, 20, 20), (40, 30, 60, 50)))
    assert (metrics["objects"], metrics["hits"]) == (2, hit_count)


def test_void_pixels_are_ignored():
    ground_truth = draw_boxes((0, 0, 20, 20))
    ground_truth[:, 20:30] = -1
    metrics = score_image(make_result((0, 0, 31, 20)), ground_truth)  # 200 void pixels and 20 false positives.
    assert metrics == pytest.approx({"accuracy": 1 - 20 / 4200, "iou": 400 / 420, "objects": 1, "hits": 1})
    with pytest.raises(PhotoError, match="only void"):
        score_image(make_result(), np.full((60, 80), -1))


@pytest.mark.parametrize("size", [(60, 80), (64, 64), (800, 570)])
def test_another_aspect_ratio_is_an_error(size):
    with pytest.raises(PhotoError, match=rf"\({size[0]} x {size[1]}\) has another aspect ratio .*\(80 x 60\)"):
        score_image(make_result(), draw_boxes(size=size))


@pytest.mark.parametrize("size", [(201, 150), (27, 20), (4000, 3000)])
def test_a_uniformly_rescaled_mask_is_scored(size):
    assert score_image(make_result((0, 0, 80, 60)), draw_boxes((0, 0, *size), size=size))["iou"] == 1


def test_empty_and_unreadable_images():
    assert score_image(make_result(), draw_boxes()) == {"accuracy": 1, "iou": 1, "objects": 0, "hits": 0}
    unreadable = make_result(size=(0, 0), error="truncated")
    assert score_image(unreadable, draw_boxes((0, 0, 40, 30))) == {"accuracy": 0.75, "iou": 0, "objects": 1, "hits": 0}


def test_an_image_counts_for_the_class_of_its_best_detection():
    cow, plane, car = ({"class": name} for name in ("cow", "plane", "car"))
    rows = [
        {"detections": [cow, car, cow], "metrics": {"accuracy": 1.0, "iou": 0.75, "objects": 3, "hits": 3}},
        {"detections": [cow, plane], "metrics": {"accuracy": 0.5, "iou": 0.25, "objects": 2, "hits": 1}},
        {"detections": [plane], "metrics": {"accuracy": 0.25, "iou": 0.125, "objects": 1, "hits": 0}},
    ]
    assert summarize_metrics(rows)["classes"] == {
        "car": {"accuracy": None, "iou": None, "photos": 0, "detections": 1},
        "cow": {"accuracy": 0.75, "iou": 0.5, "photos": 2, "detections": 3},
        "plane": {"accuracy": 0.25, "iou": 0.125, "photos": 1, "detections": 2},
    }


def test_masks_are_averaged_over_images_and_boxes_are_pooled():
    rows = [
        {"detections": [{}] * 4, "metrics": {"accuracy": 1.0, "iou": 0.5, "objects": 1, "hits": 1}},
        {"detections": [], "metrics": {"accuracy": 0.5, "iou": 0.0, "objects": 1, "hits": 0}},
        {"detections": [{}]},
    ]
    means = {"accuracy": 0.75, "iou": 0.25, "precision": 0.25, "recall": 0.5}
    counts = {"photos": 2, "unscored": 1, "objects": 2, "detections": 4, "hits": 1}
    assert summarize_metrics(iter(rows)) == means | counts
    assert summarize_metrics(rows[1:])["precision"] is None
    assert summarize_metrics(rows[2:]) == {}
