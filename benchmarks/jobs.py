"""Measurements through the API. Each runs in a new process and prints JSON: `python -m benchmarks.jobs JOB ...`."""

import json
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import hcm_torch
from benchmarks.grabcut import segment_with_grabcut
from benchmarks.stages import profile_stages

GRABCUT_IMAGE_COUNT = 16
WARMUP_IMAGE_COUNT = 64
LANDMARK_COUNT = 10


def describe_machine() -> dict[str, Any]:
    import torch

    return {"torch": torch.__version__, "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None}


def _finish_measurement(start_time: float) -> dict[str, float]:
    import torch

    return {"seconds": time.perf_counter() - start_time, "gpu_megabytes": torch.cuda.max_memory_allocated() / 2**20}


def _make_settings(evidence: str) -> "hcm_torch.Settings":
    return hcm_torch.Settings(evidence=hcm_torch.EvidenceSettings(evidence))


def time_learning(device: str, directory: str, evidence: str) -> dict[str, float]:
    """Time the first call of `learn` in a process, excluding imports."""
    from hcm_torch import learn

    start_time = time.perf_counter()
    learn(directory, _make_settings(evidence), device)
    return _finish_measurement(start_time)


def time_detection(device: str, directory: str, checkpoint: str, annotation_path: str = "") -> dict[str, float]:
    """Time detection from files to masks in memory, after a call that warms up the device and the workers."""
    model = hcm_torch.load(checkpoint, device)
    landmarks = model.landmarks(annotation_path) if annotation_path else None
    paths = sorted(Path(directory).iterdir())
    for _ in model.stream(paths[:WARMUP_IMAGE_COUNT], landmarks=landmarks):
        pass
    start_time = time.perf_counter()
    detection_count = sum(len(result.detections) for result in model.stream(paths, landmarks=landmarks))
    return _finish_measurement(start_time) | {"detections": detection_count}


def write_two_components(device: str, directory: str, checkpoint: str) -> None:
    """Save a model on edges with one component for the even images of `directory`, and one for the odd images."""
    from hcm_torch.detection.mixture import join_components

    paths = sorted(Path(directory).iterdir())
    settings = hcm_torch.Settings()
    settings.learn.max_components = 1
    first, second = (hcm_torch.learn(paths[start::2], settings, device) for start in (0, 1))
    # The components of a model share their features and background statistics.
    template = replace(second.known.components[0].template, background=first.known.components[0].template.background)
    components = [first.known.components[0], replace(second.known.components[0], template=template)]
    record = replace(first.record, components=first.record.components + second.record.components)
    hcm_torch.Model(join_components(components), first.settings, record).save(checkpoint)


def write_annotation(device: str, image_path: str, checkpoint: str, annotation_path: str) -> None:
    """Write a LabelMe file of points on the object that the model segments in `image_path`."""
    model = hcm_torch.load(checkpoint, device)
    pixels = np.argwhere(model.detect(image_path, replace(model.settings.search, count=1)).mask)
    selected = pixels[np.random.default_rng(0).choice(len(pixels), LANDMARK_COUNT, replace=False)]
    shapes = [
        {"label": str(index), "points": [[x, y]], "shape_type": "point"}
        for index, (y, x) in enumerate(selected.tolist())
    ]
    Path(annotation_path).write_text(json.dumps({"shapes": shapes, "imagePath": image_path, "imageData": None}))


def time_stages(device: str, training_directory: str, test_directory: str, evidence: str) -> dict[str, Any]:
    """Return seconds by stage for the work of both commands, done in one thread."""
    from hcm_torch import learn
    from hcm_torch.export.jsonl import make_row
    from hcm_torch.export.masks import write_masks
    from hcm_torch.runs.training_report import write_model_report
    from hcm_torch.visualization.inference import write_inference_report

    paths = sorted(Path(test_directory).iterdir())
    with tempfile.TemporaryDirectory() as output_directory, profile_stages() as learning:
        model = learn(training_directory, _make_settings(evidence), device)
        write_model_report(model, list(Path(training_directory).iterdir()), Path(output_directory))
    model.detect(paths[0])
    with tempfile.TemporaryDirectory() as output_directory, profile_stages() as inference:
        with open(Path(output_directory, "results.jsonl"), "w") as rows:
            for path, result in zip(paths, model.stream(paths), strict=True):
                write_masks(result, Path(output_directory), f"{path.stem}.png")
                print(json.dumps(make_row(result, path.name, f"masks/{path.stem}.png")), file=rows)
        write_inference_report(Path(output_directory), Path(test_directory), model.structure)
    return {"learning": learning, "inference": inference}


def time_grabcut(directory: str) -> float:
    """Return GrabCut's seconds per image, from file to mask."""
    import cv2  # noqa: F401  Excludes the import from the measurement.

    paths = sorted(Path(directory).iterdir())[:GRABCUT_IMAGE_COUNT]
    start_time = time.perf_counter()
    for path in paths:
        segment_with_grabcut(path)
    return (time.perf_counter() - start_time) / len(paths)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
