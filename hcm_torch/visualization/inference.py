"""The report of an inference run, built from the files that the run wrote."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from hcm_torch.data.image_file import open_image
from hcm_torch.data.image_io import read_image
from hcm_torch.errors import PhotoError
from hcm_torch.export.jsonl import Row
from hcm_torch.results import Structure
from hcm_torch.visualization.canvas import Canvas
from hcm_torch.visualization.figures import parses
from hcm_torch.visualization.figures.charts import draw_histogram
from hcm_torch.visualization.figures.layout import arrange_grid, sample_evenly, stack_horizontally
from hcm_torch.visualization.file_writer import write_figures, write_page
from hcm_torch.visualization.landmark_section import build_landmark_section
from hcm_torch.visualization.parts import PartHierarchy
from hcm_torch.visualization.report_rows import ReportRow, read_full_row, read_report_rows, select_gallery_rows

METRIC_LABELS = {"accuracy": "pixel accuracy", "iou": "mean IoU", "precision": "box precision", "recall": "box recall"}
MIN_HISTOGRAM_VALUES = 10


def write_inference_report(
    output_directory: Path,
    image_root: Path,
    structure: Structure,
    refusal: str | None = None,
    metrics: dict[str, Any] | None = None,
    landmark_names: Sequence[str] = (),
    landmark_warnings: Sequence[str] = (),
) -> list[Path]:
    """Write `report.html` and `figures/` under `output_directory`, and return the written paths.

    Image names in `results.jsonl` are relative to `image_root`. `refusal` is the model's `record.refusal`, and
    `metrics` the content of the run's `metrics.json`, if it wrote one. `landmark_names` are in labeling order, and
    `landmark_warnings` name the references whose labels disagree with the others.
    """
    results_path = output_directory / "results.jsonl"
    rows = read_report_rows(results_path)
    parts = PartHierarchy(structure)
    cards = [
        (row, _draw_row(read_full_row(results_path, row), parts, output_directory, image_root))
        for row in select_gallery_rows(rows)
    ]
    canvases = [canvas for _, canvas in cards if isinstance(canvas, Canvas)]
    histograms = _draw_histograms(rows)
    figures = {}
    if canvases:
        figures["detections"] = arrange_grid(sample_evenly(canvases, 12), 2, gap=12)
    if histograms:
        figures["scores"] = stack_horizontally(*histograms, gap=24)
    landmarks = build_landmark_section(output_directory, image_root, rows, landmark_names)
    if landmarks and landmarks.superimposition:
        figures["procrustes"] = landmarks.superimposition
    metrics = metrics or {}
    suffix = " (training score)" if metrics.get("training_images") else ""
    page = write_page(
        "inference.html",
        output_directory,
        parts=parts,
        refusal=refusal,
        model_saved=True,
        image_count=len(rows),
        outcome_counts=Counter(row.outcome for row in rows),
        warning_count=sum(bool(row.warnings) for row in rows),
        metrics=[
            (label + suffix, metrics[key]) for key, label in METRIC_LABELS.items() if metrics.get(key) is not None
        ],
        has_metrics=any(row.metrics for row in rows),
        landmarks=landmarks,
        landmark_warnings=landmark_warnings,
        cards=cards,
        max_drawn_parses=parses.MAX_DRAWN_PARSES,
        histograms=histograms,
        table_rows=[_make_table_row(row) for row in rows],
    )
    return [page, *write_figures(figures, output_directory / "figures")]


def _draw_row(row: Row, parts: PartHierarchy, output_directory: Path, image_root: Path) -> Canvas | str:
    """Draw an image's parses and mask, or return the error message if a file can no longer be read."""
    image_path = image_root if image_root.is_file() else image_root / row["image"]
    detections = [parses.Parse.from_row(detection) for detection in row["detections"]]
    try:
        pixels = read_image(image_path, parses.TILE_WIDTH).pixels
        with open_image(output_directory / row["mask"], row["mask"]) as mask:
            scene = parses.Scene(pixels, mask, detections)
    except PhotoError as error:
        return str(error)
    return parses.draw_parses_and_mask(parts, scene)


def _draw_histograms(rows: list[ReportRow]) -> list[Canvas]:
    columns = {
        "score": [row.score for row in rows if row.score is not None],
        "IoU": [row.metrics["iou"] for row in rows if "iou" in row.metrics],
    }
    return [
        draw_histogram(np.array(values), label, "images", 440, 170)
        for label, values in columns.items()
        if len(values) >= MIN_HISTOGRAM_VALUES
    ]


def _make_table_row(row: ReportRow) -> list[Any]:
    """Return the fields of `row` in the order that `templates/table.js` unpacks."""
    values = row.score, row.metrics.get("iou"), row.metrics.get("accuracy")
    rounded_values = [None if value is None else round(value, 3) for value in values]
    mask_url = quote(os.fsencode(row.mask)) if row.mask else None
    return [row.image, mask_url, row.outcome, row.detection_count, *rounded_values, row.error, row.warnings]
