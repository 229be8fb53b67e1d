"""Histograms and tables."""

import math
from collections.abc import Sequence

import numpy as np

from hcm_torch.visualization.canvas import Canvas, LineSegments, Rectangle, Text, measure_text_width
from hcm_torch.visualization.colors import ACCENT_COLOR, CAPTION_COLOR, GRID_COLOR, TEXT_COLOR, TILE_COLOR

MAX_BIN_COUNT = 25
BINS_PER_TICK = 5
TABLE_ROW_HEIGHT = 28


def compute_tick_step(span: float, max_step_count: int) -> float:
    """Return the smallest step of 1, 2 or 5 times a power of ten that covers `span` in `max_step_count` steps."""
    power = 10.0 ** math.floor(math.log10(span / max_step_count))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power * max_step_count >= span)


def draw_histogram(
    values: np.ndarray, x_label: str, y_label: str, width: int, height: int, is_integer: bool = False
) -> Canvas:
    """Draw a histogram of `values` [n], which are fractions in [0, 1] or, with `is_integer`, non-negative counts."""
    if is_integer:
        span = values.max() + 1
        step = max(compute_tick_step(span, MAX_BIN_COUNT), 1)
        edges = step * np.arange(BINS_PER_TICK * math.ceil(span / step / BINS_PER_TICK) + 1)
    else:
        edges = np.arange(MAX_BIN_COUNT + 1) / MAX_BIN_COUNT
    counts, _ = np.histogram(values, edges)
    left = 44
    top = 26
    right = width - 20
    bottom = height - 34
    bin_width = (right - left) / len(counts)
    max_count = max(int(counts.max()), 1)

    chart = Canvas(width, height)
    grid_lines = np.array([[left, top, right, top], [left, bottom, right, bottom]]) + 0.5
    chart.shapes.append(LineSegments(grid_lines, GRID_COLOR))
    for index in np.flatnonzero(counts).tolist():
        x = left + index * bin_width
        bar_height = max((bottom - top) * counts[index] / max_count, 1.5)
        title = f"{counts[index]:,} {y_label} from {edges[index]:,g} to {edges[index + 1]:,g}"
        chart.shapes.append(Rectangle(x, bottom - bar_height, bin_width - 1.5, bar_height, ACCENT_COLOR, title=title))
    for index in range(0, len(edges), BINS_PER_TICK):
        x = left + index * bin_width
        chart.texts.append(Text(x, bottom + 14, f"{edges[index]:,g}", 11, CAPTION_COLOR, "middle"))
    chart.texts.append(Text(left - 6, top + 4, f"{max_count:,}", 11, CAPTION_COLOR, "end"))
    chart.texts.append(Text(left, top - 10, y_label, 12, CAPTION_COLOR))
    chart.texts.append(Text((left + right) / 2, height - 4, x_label, 12, CAPTION_COLOR, "middle"))
    return chart


def draw_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Canvas:
    """Draw `rows` under `header` in right-aligned columns."""
    lines = [header, *rows]
    column_widths = [max(measure_text_width(cell, 14) for cell in column) + 24 for column in zip(*lines, strict=True)]
    right_edges = np.cumsum(column_widths).tolist()
    table = Canvas(right_edges[-1], TABLE_ROW_HEIGHT * len(lines))
    for index, line in enumerate(lines):
        color = TEXT_COLOR if index else CAPTION_COLOR
        texts = [
            Text(right - 12, TABLE_ROW_HEIGHT - 9, cell, 14, color, "end")
            for right, cell in zip(right_edges, line, strict=True)
        ]
        background = TILE_COLOR if index % 2 else table.background
        table.add_tile(0, index * TABLE_ROW_HEIGHT, Canvas(table.width, TABLE_ROW_HEIGHT, background, texts=texts))
    return table
