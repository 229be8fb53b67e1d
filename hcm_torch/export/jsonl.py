"""The rows of `results.jsonl`, from which the other exports and the inference report are built."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from hcm_torch.export.rle import encode_instances
from hcm_torch.results import Detection, Result, Structure

Row: TypeAlias = dict[str, Any]


def make_row(result: Result, image_name: str, mask_path: str | None) -> Row:
    """Return an image's row. `image_name` is relative to the image root, and `mask_path` to the output directory."""
    row: Row = {"image": image_name, "width": None, "height": None, "mask": None, "detections": []}
    if result.error is not None:
        return row | {"error": result.error}
    encodings = encode_instances(result.instances, len(result.detections))
    row["width"] = int(result.width)
    row["height"] = int(result.height)
    row["mask"] = mask_path
    row["detections"] = [
        _serialize_detection(detection, result.structure) | encoding
        for detection, encoding in zip(result.detections, encodings, strict=True)
    ]
    if result.warnings:
        row["warnings"] = list(result.warnings)
    if result.best_rejected_score is not None:
        row["best_rejected_score"] = round(float(result.best_rejected_score), 4)
    return row


def read_rows(output_directory: Path) -> Iterator[Row]:
    """Yield the rows of `output_directory/results.jsonl`."""
    with (output_directory / "results.jsonl").open("rb") as file:
        yield from (json.loads(line) for line in file if line.strip())


def read_sorted_landmark_names(output_directory: Path) -> list[str]:
    """Return the names of all landmarks in `results.jsonl`, in natural sort order ("p2" before "p10")."""
    names: set[str] = set()
    with (output_directory / "results.jsonl").open("rb") as file:
        for line in file:
            if b'"landmarks"' in line:  # runs without landmarks skip the JSON parsing
                for detection in json.loads(line)["detections"]:
                    names.update(detection.get("landmarks", ()))
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(12), name), name))


def _serialize_detection(detection: Detection, structure: Structure) -> Row:
    state = np.asarray(detection.state, np.float64)
    states = np.column_stack([state[:, :3].round(1), state[:, 3].round(3)]).tolist()
    present = detection.present.tolist()
    parents = structure.parent.tolist()
    ids = structure.ids
    leaf_count = structure.leaf_count
    fields = {
        "score": round(float(detection.score), 4),
        "box": [round(float(coordinate), 1) for coordinate in detection.box],
        "mirrored": bool(detection.mirrored),
        "angle": round(float(detection.angle), 1),
        "component": int(detection.component),
        "class": detection.class_name,
        "leaves": [states[leaf][:3] if present[leaf] else None for leaf in range(leaf_count)],
        "parts": [
            {"id": ids[node], "parent": ids[parents[node]] if parents[node] >= 0 else None}
            | dict(zip(("x", "y", "angle", "scale"), states[node], strict=True))
            for node in range(leaf_count, len(ids))
            if present[node]
        ],
    }
    if detection.landmarks:
        fields["landmarks"] = {
            name: [float(value) if name in detection.given_landmarks else round(float(value), 2) for value in position]
            for name, position in detection.landmarks.items()
        }
        fields["landmark_scores"] = {name: round(float(score), 4) for name, score in detection.landmark_scores.items()}
    if detection.landmark_errors:
        fields["landmark_errors"] = {name: round(float(error), 2) for name, error in detection.landmark_errors.items()}
    if detection.given_landmarks:
        fields["given_landmarks"] = list(detection.given_landmarks)
    return fields
