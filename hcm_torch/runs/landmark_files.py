"""The landmarks of an inference run: its annotation files, its scales, and their summary on the console."""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hcm_torch.data.annotations import order_labels
from hcm_torch.data.landmark_files import LandmarkFiles
from hcm_torch.data.registry import Sample
from hcm_torch.export.jsonl import Row
from hcm_torch.runs.console import format_count, print_table, print_warning

if TYPE_CHECKING:
    from hcm_torch import Landmarks


def list_landmark_inputs(files: LandmarkFiles) -> list[Path]:
    """Return the annotation files and the images to which they refer. Embedded images have no file."""
    images = [annotation.image for annotation in files.annotations]
    return files.paths + [image for image in images if isinstance(image, Path)]


def summarize_landmarks(files: LandmarkFiles, landmarks: "Landmarks | None") -> dict[str, Any]:
    """Return the landmark fields of summary.json."""
    return {
        "landmark_names": order_labels(files.annotations),
        "landmark_files": list(map(str, files.paths)),
        "landmark_errors": landmarks.errors if landmarks else {},
        "landmark_warnings": list(landmarks.warnings) if landmarks else [],
    }


def summarize_scales(files: LandmarkFiles, samples: Sequence[Sample], user_scale: float | None) -> dict[str, Any]:
    """Return the scale fields of summary.json, in units per pixel. `user_scale` overrides the TPS records."""
    if user_scale is not None or not files.scales:
        return {"scale": user_scale, "image_scales": {}}
    scales_by_path = {path.resolve(): scale for path, scale in files.scales if path}
    scales = {sample.name: scales_by_path.get(sample.path.resolve()) for sample in samples}
    return {"scale": files.common_scale, "image_scales": {name: scale for name, scale in scales.items() if scale}}


def print_landmarks(landmarks: "Landmarks", files: LandmarkFiles) -> None:
    print(
        f"{format_count(len(landmarks.names), 'landmark')} from {format_count(len(files.annotations), 'labeled image')}"
    )
    if files.prediction_count:
        count = format_count(files.prediction_count, "prediction")
        print(f"Not used as labels: {count} whose points were neither changed nor confirmed")
    if landmarks.errors:
        errors = {name: f"{error:.1f} px" for name, error in landmarks.errors.items()}
        rows = [(name, errors.get(name, "labeled once")) for name in landmarks.names]
        print_table(("Landmark", "Leave-one-out error"), rows, "<>")


def print_landmark_outcome(rows: Iterable[Row], warnings: Sequence[str]) -> None:
    """Print the numbers of given and predicted landmarks in `rows`, and the `warnings` about the references."""
    given_count = 0
    predicted_count = 0
    errors = []
    for detection in (detection for row in rows for detection in row["detections"]):
        given_names = detection.get("given_landmarks", ())
        given_count += len(given_names)
        predicted_count += len(detection.get("landmarks", ())) - len(given_names)
        errors += [error for name, error in detection.get("landmark_errors", {}).items() if name not in given_names]
    detail = f", with a median expected error of {statistics.median(errors):.1f} px" if errors else ""
    print(f"Landmarks: {given_count:,} given, {predicted_count:,} predicted{detail}")
    for message in warnings:
        print_warning(message)
