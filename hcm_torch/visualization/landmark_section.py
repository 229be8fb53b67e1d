"""The landmark section of the inference report."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mode

import numpy as np

from hcm_torch.errors import PhotoError
from hcm_torch.export.jsonl import read_rows
from hcm_torch.visualization.canvas import Canvas
from hcm_torch.visualization.figures.landmarks import draw_landmark_detail, draw_superimposition
from hcm_torch.visualization.report_rows import ReportRow, read_full_row
from hcm_torch.visualization.shape_analysis import (
    LandmarkShape,
    collect_shapes,
    rank_for_labeling,
    superimpose_shapes,
)

MAX_SUGGESTIONS = 12
MAX_DRAWN_SUGGESTIONS = 6  # each decodes an image


@dataclass(frozen=True)
class LandmarkStatistics:
    name: str
    given_count: int
    predicted_count: int
    median_error: float | None  # expected, in pixels, over the predictions


@dataclass(frozen=True)
class Suggestion:
    """An image to label next."""

    shape: LandmarkShape
    is_outlier: bool
    canvas: Canvas | None


@dataclass(frozen=True)
class LandmarkSection:
    statistics: list[LandmarkStatistics]
    superimposition: Canvas | None
    shape_count: int  # in the superimposition
    outliers: list[tuple[LandmarkShape, float]]  # with their Procrustes distances, in descending order
    suggestions: list[Suggestion]


def build_landmark_section(
    output_directory: Path, image_root: Path, rows: list[ReportRow], names: Sequence[str]
) -> LandmarkSection | None:
    """Analyze the landmarks `names` in `results.jsonl`. Return None if no detection has any."""
    shapes = collect_shapes(read_rows(output_directory), names) if names else []
    if not shapes:
        return None
    component = mode(shape.component for shape in shapes)  # Different views or kinds have no common mean shape.
    superimposition = superimpose_shapes([shape for shape in shapes if shape.component == component])
    outliers = []
    if superimposition:
        indices = np.flatnonzero(superimposition.is_outlier)
        outliers = [(superimposition.shapes[index], float(superimposition.distances[index])) for index in indices]
    outlier_shapes = [shape for shape, _ in outliers]
    rows_by_image = {row.image: row for row in rows}
    suggestions = []
    for rank, shape in enumerate(rank_for_labeling(shapes, outlier_shapes)[:MAX_SUGGESTIONS]):
        is_drawn = rank < MAX_DRAWN_SUGGESTIONS
        canvas = _draw_shape(shape, rows_by_image[shape.image], output_directory, image_root) if is_drawn else None
        suggestions.append(Suggestion(shape, any(shape is outlier for outlier in outlier_shapes), canvas))
    return LandmarkSection(
        statistics=_compute_statistics(shapes, names),
        superimposition=draw_superimposition(superimposition, names) if superimposition else None,
        shape_count=len(superimposition.shapes) if superimposition else 0,
        outliers=sorted(outliers, key=lambda outlier: -outlier[1]),
        suggestions=suggestions,
    )


def _compute_statistics(shapes: list[LandmarkShape], names: Sequence[str]) -> list[LandmarkStatistics]:
    present_counts = np.sum([np.isfinite(shape.positions) for shape in shapes], axis=0).tolist()
    given_counts = np.sum([shape.is_given for shape in shapes], axis=0).tolist()
    errors = np.stack([shape.errors for shape in shapes], axis=1)  # [landmark, shape]
    medians = [float(np.nanmedian(values)) if np.isfinite(values).any() else None for values in errors]
    return [
        LandmarkStatistics(name, given_count, present_count - given_count, median)
        for name, given_count, present_count, median in zip(names, given_counts, present_counts, medians, strict=True)
    ]


def _draw_shape(shape: LandmarkShape, row: ReportRow, output_directory: Path, image_root: Path) -> Canvas | None:
    full_row = read_full_row(output_directory / "results.jsonl", row)
    image_path = image_root if image_root.is_file() else image_root / row.image
    try:
        return draw_landmark_detail(image_path, full_row, full_row["detections"][shape.instance_id - 1])
    except PhotoError:  # the image moved after inference; the table still lists it
        return None
