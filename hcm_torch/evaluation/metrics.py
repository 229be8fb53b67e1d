"""Segmentation and detection metrics. Accuracy, IoU, precision and recall are fractions from 0 to 1."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from hcm_torch.config.classes import DEFAULT_CLASS_NAME
from hcm_torch.errors import PhotoError
from hcm_torch.results import Result

MATCH_IOU = 0.5  # Minimum IoU between a detection's box and the ground-truth box that it matches.
ASPECT_TOLERANCE = 0.01  # Relative difference between the aspect ratios of mask and image, beyond pixel rounding.

Box: TypeAlias = Sequence[float]  # left, top, right, bottom


def score_image(result: Result, ground_truth: np.ndarray) -> dict[str, float]:
    """Compare `result` with the instance ids `ground_truth` [h, w], at the resolution of `ground_truth`.

    Pixels with a negative id are void and ignored. An unreadable image counts as an empty prediction. Raises
    PhotoError if the mask has another aspect ratio than the image, or only void pixels.
    """
    height, width = ground_truth.shape
    is_valid = ground_truth >= 0
    if not is_valid.any():
        raise PhotoError("the ground-truth mask contains only void pixels")
    is_foreground = ground_truth > 0
    if result.error is None:
        _check_aspect_ratio((width, height), (result.width, result.height))
        is_predicted = _resize_mask(result.mask, width, height) & is_valid
    else:
        is_predicted = np.zeros_like(is_foreground)
    intersection = np.count_nonzero(is_predicted & is_foreground)
    union = np.count_nonzero(is_predicted | is_foreground)

    true_boxes = [_compute_box(ground_truth == instance_id) for instance_id in np.unique(ground_truth[is_foreground])]
    predicted_boxes = [
        np.multiply(detection.box, [width / result.width, height / result.height] * 2).tolist()
        for detection in result.detections
    ]
    return {
        "accuracy": float(1 - (union - intersection) / np.count_nonzero(is_valid)),
        "iou": float(intersection / union) if union else 1.0,
        "objects": len(true_boxes),
        "hits": _count_matches(predicted_boxes, true_boxes),
    }


def summarize_metrics(rows: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Return the content of metrics.json from rows whose "metrics" come from `score_image`; {} if none has any.

    Accuracy and IoU are means over images. Precision and recall pool the boxes of all images. Unless the class
    has its default name, "classes" has each one's detections, and the means of the images whose best detection it is.
    """
    totals: Counter[str] = Counter()
    class_totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for row in rows:
        if metrics := row.get("metrics"):
            totals.update(metrics | {"photos": 1, "detections": len(row["detections"])})
            for rank, detection in enumerate(row["detections"]):
                class_total = class_totals[detection.get("class", DEFAULT_CLASS_NAME)]
                class_total.update({"detections": 1} | ({} if rank else metrics | {"photos": 1}))
        else:
            totals["unscored"] += 1
    if not totals["photos"]:
        return {}
    summary: dict[str, Any] = {
        "accuracy": totals["accuracy"] / totals["photos"],
        "iou": totals["iou"] / totals["photos"],
        "precision": totals["hits"] / totals["detections"] if totals["detections"] else None,
        "recall": totals["hits"] / totals["objects"] if totals["objects"] else None,
    } | {key: totals[key] for key in ("photos", "unscored", "objects", "detections", "hits")}
    if class_totals.keys() - {DEFAULT_CLASS_NAME}:
        summary["classes"] = {name: _summarize_class(class_totals[name]) for name in sorted(class_totals)}
    return summary


def _summarize_class(totals: Counter[str]) -> dict[str, Any]:
    means = {key: totals[key] / totals["photos"] if totals["photos"] else None for key in ("accuracy", "iou")}
    return means | {key: totals[key] for key in ("photos", "detections")}


def compute_box_iou(first: Box, second: Box) -> float:
    """Return the intersection over union of two boxes."""
    width, height = (max(0, min(first[axis + 2], second[axis + 2]) - max(first[axis], second[axis])) for axis in (0, 1))
    union = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (first, second)) - width * height
    return width * height / union if union else 0.0


def _check_aspect_ratio(mask_size: tuple[int, int], image_size: tuple[int, int]) -> None:
    """A uniformly rescaled mask is valid; a rotated, cropped or stretched one does not align with the image."""
    log_ratio = math.log(mask_size[0] * image_size[1] / (mask_size[1] * image_size[0]))
    if abs(log_ratio) > ASPECT_TOLERANCE + 1 / min(*mask_size, *image_size):
        hint = "; it may lack the image's EXIF rotation" if mask_size == image_size[::-1] else ""
        raise PhotoError(
            f"the ground-truth mask ({mask_size[0]} x {mask_size[1]}) has another aspect ratio than the image "
            f"({image_size[0]} x {image_size[1]}){hint}"
        )


def _count_matches(predicted_boxes: list[Box], true_boxes: list[Box]) -> int:
    """Match greedily: each predicted box, by descending score, takes the unmatched true box of highest IoU."""
    unmatched_boxes = list(true_boxes)
    for box in predicted_boxes:
        overlaps = [compute_box_iou(box, true_box) for true_box in unmatched_boxes]
        if overlaps and max(overlaps) >= MATCH_IOU:
            del unmatched_boxes[overlaps.index(max(overlaps))]
    return len(true_boxes) - len(unmatched_boxes)


def _compute_box(mask: np.ndarray) -> Box:
    rows = np.flatnonzero(mask.any(axis=1))
    columns = np.flatnonzero(mask.any(axis=0))
    return int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1


def _resize_mask(mask: np.ndarray, width: int, height: int) -> np.ndarray:
    return np.asarray(Image.fromarray(mask).convert("L").resize((width, height), Image.Resampling.BILINEAR)) > 127
