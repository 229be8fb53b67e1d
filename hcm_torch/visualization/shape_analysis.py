"""Generalized Procrustes analysis of predicted landmarks, and the ranking of images for further labeling."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from hcm_torch.export.jsonl import Row

MIN_ALIGNED_LANDMARKS = 3  # a similarity transform fits two landmarks exactly
MIN_SHAPES_FOR_OUTLIERS = 5
MIN_OUTLIER_DISTANCE = 1e-3  # below this, differences are due to the rounding of coordinates
PROCRUSTES_ITERATIONS = 10


@dataclass(frozen=True, slots=True)
class LandmarkShape:
    """The landmarks of one detection."""

    image: str
    instance_id: int
    positions: np.ndarray  # [landmark] complex x + iy in pixels; NaN where missing
    errors: np.ndarray  # [landmark] expected error in pixels; NaN where missing, given or unknown
    is_given: np.ndarray  # [landmark]
    object_size: float  # the longer side of the detection's box, in pixels
    component: int = 0

    @property
    def is_labeled(self) -> bool:
        return bool(self.is_given[np.isfinite(self.positions)].all())

    @property
    def mean_error(self) -> float | None:
        """The mean expected error of the predicted landmarks, in pixels."""
        errors = self.errors[np.isfinite(self.errors)]
        return float(errors.mean()) if len(errors) else None


@dataclass(frozen=True)
class Superimposition:
    """Shapes after translation, scaling, rotation and reflection onto their mean, which has unit centroid size."""

    shapes: list[LandmarkShape]
    aligned: np.ndarray  # [shape, landmark] complex; NaN where missing
    mean: np.ndarray  # [landmark] complex; NaN where missing in all shapes
    distances: np.ndarray  # [shape] Procrustes distance to the mean
    is_outlier: np.ndarray  # [shape]


def collect_shapes(rows: Iterable[Row], names: Sequence[str]) -> list[LandmarkShape]:
    """Return the shape of each detection in `rows` that has landmarks, ordered as in `names`."""
    shapes = []
    for row in rows:
        for instance_id, detection in enumerate(row["detections"], 1):
            if not (landmarks := detection.get("landmarks")):
                continue
            is_given = np.array([name in detection.get("given_landmarks", ()) for name in names])
            known_errors = detection.get("landmark_errors", {})
            positions = np.array(
                [complex(*landmarks[name]) if name in landmarks else np.nan for name in names], complex
            )
            errors = np.where(is_given, np.nan, [known_errors.get(name, np.nan) for name in names])
            left, top, right, bottom = detection["box"]
            object_size = max(right - left, bottom - top, 1.0)
            component = detection.get("component", 0)
            shapes.append(LandmarkShape(row["image"], instance_id, positions, errors, is_given, object_size, component))
    return shapes


def superimpose_shapes(shapes: Sequence[LandmarkShape]) -> Superimposition | None:
    """Align `shapes` by generalized Procrustes analysis. Return None if fewer than two can be aligned.

    Each shape is fitted to the mean on the landmarks that it has. An outlier's distance exceeds the upper quartile
    by more than 1.5 interquartile ranges (Tukey's fence).
    """
    shapes = [shape for shape in shapes if _count_distinct(shape.positions) >= MIN_ALIGNED_LANDMARKS]
    if len(shapes) < 2:
        return None
    positions = np.stack([shape.positions for shape in shapes])
    is_present = np.isfinite(positions)
    mean = _normalize_shape(positions[is_present.sum(1).argmax()])
    for _ in range(PROCRUSTES_ITERATIONS):
        mean = _normalize_shape(_average_finite(_fit_shapes(positions, mean), axis=0))
    aligned = _fit_shapes(positions, mean)
    distances = np.sqrt(_average_finite(np.abs(aligned - mean) ** 2, axis=1) * np.isfinite(mean).sum())
    lower_quartile, upper_quartile = np.nanpercentile(distances, [25, 75])
    fence = max(upper_quartile + 1.5 * (upper_quartile - lower_quartile), MIN_OUTLIER_DISTANCE)
    is_outlier = (distances > fence) & (len(shapes) >= MIN_SHAPES_FOR_OUTLIERS)
    return Superimposition(shapes, aligned, mean, distances, is_outlier)


def rank_for_labeling(shapes: Sequence[LandmarkShape], outliers: Iterable[LandmarkShape]) -> list[LandmarkShape]:
    """Return the highest-ranked unlabeled shape of each image, in descending order of rank.

    `outliers` rank first. Within each group, shapes rank by mean expected error relative to the object's size.
    """
    outlier_keys = {(shape.image, shape.instance_id) for shape in outliers}

    def compute_priority(shape: LandmarkShape) -> tuple[bool, float]:
        return (shape.image, shape.instance_id) in outlier_keys, (shape.mean_error or 0.0) / shape.object_size

    best_by_image: dict[str, LandmarkShape] = {}
    for shape in sorted(shapes, key=compute_priority, reverse=True):
        if not shape.is_labeled:
            best_by_image.setdefault(shape.image, shape)
    return list(best_by_image.values())


def _fit_shapes(positions: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Fit `positions` [shape, landmark] to `target` [landmark] by a least-squares similarity or reflection."""
    is_shared = np.isfinite(positions) & np.isfinite(target)
    shared_target = np.where(is_shared, target, np.nan)
    target_centroids = _average_finite(shared_target, axis=1)[:, None]
    centered = positions - _average_finite(np.where(is_shared, positions, np.nan), axis=1)[:, None]
    candidates = np.stack([centered, centered.conj()])  # [reflection, shape, landmark]
    covariances = np.nansum(candidates.conj() * (shared_target - target_centroids), axis=2)
    variances = np.nansum(np.abs(centered) ** 2 * is_shared, axis=1)
    fitted = candidates * (covariances / np.maximum(variances, 1e-12))[..., None] + target_centroids
    return fitted[np.abs(covariances).argmax(0), np.arange(len(positions))]


def _normalize_shape(positions: np.ndarray) -> np.ndarray:
    centered = positions - np.nanmean(positions)
    return centered / np.sqrt(np.nansum(np.abs(centered) ** 2))


def _average_finite(values: np.ndarray, axis: int) -> np.ndarray:
    """Like `np.nanmean`, but without a warning where all values are NaN."""
    counts = np.isfinite(values).sum(axis)
    return np.where(counts > 0, np.nansum(values, axis) / np.maximum(counts, 1), np.nan)


def _count_distinct(positions: np.ndarray) -> int:
    return len(set(positions[np.isfinite(positions)].tolist()))
