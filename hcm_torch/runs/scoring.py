"""Scoring a run's results against ground truth, and counting their outcomes."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from hcm_torch.data.registry import Sample
from hcm_torch.errors import PhotoError
from hcm_torch.evaluation.metrics import score_image, summarize_metrics
from hcm_torch.export.jsonl import Row
from hcm_torch.results import Result
from hcm_torch.runs.console import print_warning
from hcm_torch.runs.exit_status import SUCCESS, UNREADABLE_INPUTS


class ResultCounter:
    """Accumulates the outcomes, errors and warnings of rows."""

    def __init__(self) -> None:
        self.counts = dict.fromkeys(("none", "one", "several", "unreadable"), 0)
        self.class_counts: Counter[str] = Counter()  # of the detections
        self.errors: list[str] = []  # one per unreadable image or ground-truth mask
        self.warnings: dict[str, list[str]] = {}  # by image name
        self.best_rejected: tuple[float, str] | None = None  # score and image name

    @property
    def exit_status(self) -> int:
        return UNREADABLE_INPUTS if self.errors else SUCCESS

    def count_rows(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Yield `rows`, counting each."""
        for row in rows:
            outcome = ("none", "one", "several")[min(len(row["detections"]), 2)]
            self.counts["unreadable" if row.get("error") else outcome] += 1
            self.class_counts.update(detection["class"] for detection in row["detections"])
            self.errors += [row[key] for key in ("error", "metrics_error") if row.get(key)]
            if row.get("warnings"):
                self.warnings[row["image"]] = list(row["warnings"])
            score = row.get("best_rejected_score")
            if score is not None and (self.best_rejected is None or score > self.best_rejected[0]):
                self.best_rejected = score, row["image"]
            yield row

    def print_warnings(self, threshold: float) -> None:
        """Name each unreadable or partly processed file, and advise if nothing reached the score `threshold`."""
        for error in self.errors:
            print_warning(error)
        for image_name, messages in self.warnings.items():
            for message in messages:
                print_warning(message if image_name in message else f"{image_name}: {message}")
        if self.counts["none"] and not (self.counts["one"] or self.counts["several"]):
            print_warning(self._format_detection_advice(threshold))

    def _format_detection_advice(self, threshold: float) -> str:
        reason = f"no candidate reached search.threshold={threshold:g}"
        if self.best_rejected:
            score, image_name = self.best_rejected
            reason = f"the best rejected score is {score:.2f}, in {image_name}, and search.threshold is {threshold:g}"
        return (
            f"no detection in any image: {reason}. Try a lower search.threshold, search.rotation=180 for rotated "
            "objects, a lower search.smallest for small objects, or search.count=1 if each image shows the object"
        )


def score_sample(result: Result, sample: Sample) -> dict[str, Any]:
    """Return the fields that ground truth adds to a row. An unreadable mask leaves its image unscored."""
    if sample.load_ground_truth is None:
        return {}
    try:
        return {"metrics": score_image(result, sample.load_ground_truth())}
    except PhotoError as error:
        return {"metrics_error": str(error)}


def count_training_images(samples: Iterable[Sample], training_paths: Iterable[str]) -> int:
    """Return how many of the `samples` with ground truth are files that the model was learned from."""
    real_paths = set(map(os.path.realpath, training_paths))
    return sum(os.path.realpath(sample.path) in real_paths for sample in samples if sample.load_ground_truth)


def compute_metrics(rows: Iterable[Row], training_image_count: int) -> dict[str, Any]:
    """Return the content of metrics.json, or {} if no row is scored. `training_images` marks a training score."""
    metrics = summarize_metrics(rows)
    return metrics | {"training_images": training_image_count} if metrics and training_image_count else metrics
