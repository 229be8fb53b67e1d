"""Arrange canvases in grids, and subsample items to the available space."""

from collections.abc import Sequence
from typing import TypeVar

from hcm_torch.visualization.canvas import Canvas, Text
from hcm_torch.visualization.colors import CAPTION_COLOR, TEXT_COLOR

T = TypeVar("T")


def sample_evenly(items: Sequence[T], max_count: int) -> list[T]:
    """Return at most `max_count` evenly spaced `items`, starting with the first."""
    count = min(len(items), max_count)
    return [items[index * len(items) // count] for index in range(count)]


def arrange_grid(tiles: Sequence[Canvas], column_count: int, gap: int = 8) -> Canvas:
    """Arrange `tiles` in row-major order, `gap` pixels apart. A row has the height of its tallest tile."""
    positioned_tiles = []
    top = 0
    for start in range(0, len(tiles), column_count):
        row = tiles[start : start + column_count]
        left = 0
        for tile in row:
            positioned_tiles.append((left, top, tile))
            left += tile.width + gap
        top += max(tile.height for tile in row) + gap
    width = max((x + tile.width for x, _, tile in positioned_tiles), default=1)
    return Canvas(width, max(top - gap, 1), tiles=positioned_tiles)


def stack_horizontally(*tiles: Canvas, gap: int = 8) -> Canvas:
    return arrange_grid(tiles, len(tiles), gap)


def stack_vertically(*tiles: Canvas, gap: int = 8) -> Canvas:
    return arrange_grid(tiles, 1, gap)


def add_caption(tile: Canvas, caption: str) -> Canvas:
    text = Text(1, tile.height + 16, caption, 13, CAPTION_COLOR)
    return Canvas(tile.width, tile.height + 22, tiles=[(0, 0, tile)], texts=[text])


def stack_components(figures: Sequence[Canvas]) -> Canvas:
    """Stack one figure for each of a model's components, with a title above each if there are several."""
    if len(figures) == 1:
        return figures[0]
    titled_figures = [
        Canvas(
            figure.width,
            figure.height + 26,
            tiles=[(0, 26, figure)],
            texts=[Text(1, 17, f"Component {index}", 15, TEXT_COLOR)],
        )
        for index, figure in enumerate(figures)
    ]
    return stack_vertically(*titled_figures, gap=16)


def add_margin(canvas: Canvas, margin: int = 12) -> Canvas:
    return Canvas(canvas.width + 2 * margin, canvas.height + 2 * margin, tiles=[(margin, margin, canvas)])
