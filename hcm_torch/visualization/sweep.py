"""The bar chart of a sweep, with one row per job."""

import textwrap
from pathlib import Path
from typing import Any

from hcm_torch.visualization.canvas import Canvas, Rectangle, Text, measure_text_width
from hcm_torch.visualization.colors import (
    ACCENT_COLOR,
    CAPTION_COLOR,
    GRID_COLOR,
    HIGHLIGHT_COLOR,
    TEXT_COLOR,
    TILE_COLOR,
)
from hcm_torch.visualization.figures.layout import stack_vertically
from hcm_torch.visualization.file_writer import write_figures

BAR_WIDTH = 300  # at 100%
COLUMN_WIDTH = 372
LINE_HEIGHT = 16
MAX_LABEL_LINE_LENGTH = 60
MAX_ERROR_LENGTH = 96
COLUMN_LABELS = {"iou": "IoU", "accuracy": "Pixel accuracy"}


def write_sweep_plot(rows: list[dict[str, Any]], output_directory: Path) -> list[Path]:
    """Write `sweep.png` and `sweep.svg`. Each row has `job`, `error`, and `iou` and `accuracy` in [0, 1] or None."""
    labels = [textwrap.wrap(row["job"], MAX_LABEL_LINE_LENGTH) or [""] for row in rows]
    label_width = max((measure_text_width(line, 13) for lines in labels for line in lines), default=0) + 16
    maxima = {key: max((row[key] for row in rows if row[key] is not None), default=None) for key in COLUMN_LABELS}
    titles = [
        Text(label_width + COLUMN_WIDTH * index, 16, title, 14) for index, title in enumerate(COLUMN_LABELS.values())
    ]
    header = Canvas(label_width + COLUMN_WIDTH * len(COLUMN_LABELS), 26, texts=titles)
    job_rows = [_draw_job(row, lines, label_width, maxima) for row, lines in zip(rows, labels, strict=True)]
    return write_figures({"sweep": stack_vertically(header, *job_rows, gap=0)}, output_directory)


def _draw_job(row: dict[str, Any], label_lines: list[str], label_width: int, maxima: dict[str, float | None]) -> Canvas:
    canvas = Canvas(label_width + COLUMN_WIDTH * len(COLUMN_LABELS), LINE_HEIGHT * len(label_lines) + 10)
    canvas.texts.extend(Text(0, 17 + LINE_HEIGHT * index, line, 13) for index, line in enumerate(label_lines))
    if row["error"]:
        message = " ".join(row["error"].split())
        if len(message) > MAX_ERROR_LENGTH:
            message = message[:MAX_ERROR_LENGTH] + "…"
        canvas.texts.append(Text(label_width, 17, f"failed: {message}", 13, HIGHLIGHT_COLOR))
        return canvas
    for index, key in enumerate(COLUMN_LABELS):
        x = label_width + COLUMN_WIDTH * index
        value = row[key]
        if value is None:
            canvas.texts.append(Text(x, 17, "not scored", 13, CAPTION_COLOR))
            continue
        is_best = value == maxima[key]
        canvas.shapes.append(Rectangle(x, 5, BAR_WIDTH, 16, TILE_COLOR))
        canvas.shapes.append(Rectangle(x, 5, BAR_WIDTH * value, 16, ACCENT_COLOR if is_best else GRID_COLOR))
        canvas.texts.append(Text(x + BAR_WIDTH + 8, 17, f"{value:.1%}", 13, TEXT_COLOR if is_best else CAPTION_COLOR))
    return canvas
