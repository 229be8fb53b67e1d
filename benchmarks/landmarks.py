"""Landmark accuracy, shape variance and error calibration on the labeled sets in $HCM_DATA/specimens and /willow."""

import argparse
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy.io import loadmat
from scipy.spatial.distance import pdist

import hcm_torch
from benchmarks.measure import print_table
from hcm_torch.data.annotations import Annotation

TRAINING_COUNT = 12
MAX_RELATIVE_ERROR = 0.1  # also the error of a landmark that is not placed
PCK_RADIUS = 0.1  # relative to the longer side of the true landmarks' box
HEADER = ["Set", "References", "Error, %", "PCK, %", "Variance ratio", "Top tenth", "Expected over actual"]


def read_points(image_path: Path) -> np.ndarray:
    """Return the true landmarks [landmark, 2] from the JSON or MATLAB file beside an image."""
    if image_path.with_suffix(".json").exists():
        return np.array(json.loads(image_path.with_suffix(".json").read_text()), float)
    return np.array(loadmat(image_path.with_suffix(".mat"))["pts_coord"].T, float)


def normalize_shapes(shapes: np.ndarray) -> np.ndarray:
    """Return `shapes` [shape, landmark, 2] as complex vectors [shape, landmark] with mean 0 and norm 1."""
    vectors = shapes @ (1, 1j)
    vectors = vectors - vectors.mean(1, keepdims=True)
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def compute_procrustes_variance(shapes: np.ndarray) -> float:
    """Return the mean squared full Procrustes distance of `shapes` [shape, landmark, 2] from their mean shape."""
    return float(1 - np.linalg.norm(normalize_shapes(shapes), 2) ** 2 / len(shapes))


def sort_by_typicality(paths: Sequence[Path]) -> list[Path]:
    """Sort images by the median Procrustes distance between their landmarks and those of the others."""
    vectors = normalize_shapes(np.array([read_points(path) for path in paths]))
    return [paths[index] for index in np.argsort(-np.median(np.abs(vectors @ vectors.conj().T), 1), kind="stable")]


def measure_transfer(model: "hcm_torch.Model", references: Sequence[Path], test_paths: Sequence[Path]) -> list[float]:
    """Return the numeric columns of `HEADER` for landmarks transferred from `references` to `test_paths`."""
    annotations = [
        Annotation.from_positions(path.name, path, {str(k): (x, y) for k, (x, y) in enumerate(read_points(path))})
        for path in references
    ]
    landmarks = model.landmarks(annotations)
    truth = np.array([read_points(path) for path in test_paths])
    predicted = np.full_like(truth, np.inf)
    expected_errors = np.full(truth.shape[:2], np.inf)
    for index, result in enumerate(model.stream(test_paths, landmarks=landmarks)):
        for detection in result.detections[:1]:
            for name, position in detection.landmarks.items():
                predicted[index, int(name)] = position
                expected_errors[index, int(name)] = detection.landmark_errors[name]
    errors = np.linalg.norm(predicted - truth, axis=2)
    lengths = np.array([pdist(points).max() for points in truth])
    box_sides = np.ptp(truth, axis=1).max(1)
    is_placed = np.isfinite(errors)
    is_complete = is_placed.all(1)
    ranked_errors = errors[is_placed][np.argsort(-expected_errors[is_placed])]
    return [
        100 * np.minimum(errors / lengths[:, None], MAX_RELATIVE_ERROR).mean(),
        100 * (errors <= PCK_RADIUS * box_sides[:, None]).mean(),
        compute_procrustes_variance(predicted[is_complete]) / compute_procrustes_variance(truth[is_complete]),
        ranked_errors[: len(ranked_errors) // 10].mean() / ranked_errors.mean(),
        expected_errors[is_placed].mean() / ranked_errors.mean(),
    ]


def measure_set(directory: Path, evidence: str, checkpoint_directory: Path | None) -> Iterator[list[object]]:
    """Yield the rows of one set. One reference is the most typical, or on WILLOW the mean over the best three."""
    paths = sorted(directory.glob("*.jpg"))
    training_paths = [paths[index] for index in np.linspace(0, len(paths) - 1, TRAINING_COUNT).astype(int)]
    test_paths = [path for path in paths if path not in training_paths]
    checkpoint = checkpoint_directory and checkpoint_directory / f"{directory.name}_{evidence}.pt"
    if checkpoint and checkpoint.exists():
        model = hcm_torch.load(checkpoint)
    else:
        settings = hcm_torch.Settings(evidence=hcm_torch.EvidenceSettings(evidence))
        settings.learn.refuse = False
        model = hcm_torch.learn(training_paths, settings)
        if checkpoint:
            model.save(checkpoint)
    ranked_paths = sort_by_typicality(training_paths)
    single_references = [[path] for path in ranked_paths[: 3 if directory.parent.name == "willow" else 1]]
    for reference_sets in single_references, [ranked_paths]:
        values = np.mean([measure_transfer(model, references, test_paths) for references in reference_sets], 0)
        yield [directory.name, len(reference_sets[0]), *(f"{value:.2f}" for value in values)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.landmarks", description=__doc__)
    parser.add_argument("--evidence", default="edges", help="edges or dinov2")
    parser.add_argument("--sets", nargs="+", help="names of the sets' directories; all by default")
    parser.add_argument("--checkpoints", type=Path, help="a directory in which models are saved and reused")
    options = parser.parse_args()
    root = Path(os.environ["HCM_DATA"])
    directories = [*sorted(root.glob("specimens/*/")), *sorted(root.glob("willow/*/"))]
    selected = [directory for directory in directories if directory.name in (options.sets or [directory.name])]
    rows = (row for directory in selected for row in measure_set(directory, options.evidence, options.checkpoints))
    print_table(f"Landmarks, evidence={options.evidence}", HEADER, rows)


if __name__ == "__main__":
    main()
