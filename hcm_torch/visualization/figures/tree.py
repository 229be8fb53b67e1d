"""Figure 5, left: the hierarchy as a tree, with the nodes from top-down extension marked."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hcm_torch.visualization.canvas import Canvas, Circles, LineSegments, Text
from hcm_torch.visualization.colors import BACKGROUND_COLOR, CAPTION_COLOR, GRID_COLOR, HIGHLIGHT_COLOR
from hcm_torch.visualization.figures.sketches import draw_node, draw_node_in_model
from hcm_torch.visualization.parts import PartHierarchy

PAGE_WIDTH = 1168
LEVEL_LABEL_WIDTH = 56
MIN_COLUMN_WIDTH = 30
MAX_COLUMN_WIDTH = 110
LEVEL_GAP = 46  # between the tiles of adjacent levels
DASH_PERIOD = 6.5


class NodeBox(NamedTuple):
    left: float
    top: int
    width: int
    height: int


def draw_tree(parts: PartHierarchy) -> Canvas:
    """Draw one row per level, with a tile for each inner node and a circle for each leaf."""
    structure = parts.structure
    spans = _assign_columns(parts, parts.root, 0)
    column_count = spans[parts.root].stop
    column_width = int(np.clip((PAGE_WIDTH - LEVEL_LABEL_WIDTH) // column_count, MIN_COLUMN_WIDTH, MAX_COLUMN_WIDTH))
    level_count = int(structure.level[parts.root]) + 1
    heights = [8, min(column_width - 6, 56)]
    for level in range(2, level_count):
        mean_node_width = column_width * column_count / max(int((structure.level == level).sum()), 1)
        heights.append(int(min(0.62 * mean_node_width, 30 + 40 * level, 170)))
    tops = [sum(height + LEVEL_GAP for height in heights[level + 1 :]) + 4 for level in range(level_count)]

    boxes: dict[int, NodeBox] = {}
    for node, span in spans.items():
        level = int(structure.level[node])
        height = heights[level]
        width = height if level == 1 else min(height * 4 // 3, len(span) * column_width - 6)
        center = LEVEL_LABEL_WIDTH + (span.start + span.stop) * column_width / 2
        boxes[node] = NodeBox(round(center - width / 2), tops[level], width, height)
    for parent, leaves in parts.leaves_by_parent.items():  # a node's own leaves occupy its last column
        for index, leaf in enumerate(leaves):
            x = LEVEL_LABEL_WIDTH + column_width * (spans[parent].stop - 0.9 + 0.8 * (index + 0.5) / len(leaves))
            boxes[leaf] = NodeBox(x, tops[0], 0, 0)

    canvas = Canvas(LEVEL_LABEL_WIDTH + column_count * column_width, tops[0] + heights[0] + 8)
    for level in range(level_count):
        canvas.texts.append(Text(0, tops[level] + heights[level] / 2 + 4, f"Level {level}", 12, CAPTION_COLOR))
    canvas.shapes.extend(_make_edges(parts, parent, boxes) for parent in spans)
    for parent, leaves in parts.leaves_by_parent.items():
        radius = min(0.36 * column_width / len(leaves), 3.5)
        circles = np.array([[boxes[leaf].left, tops[0] + 3, radius] for leaf in leaves])
        is_top_down = structure.top_down[leaves]
        color = parts.get_color(parent)
        canvas.shapes.append(Circles(circles[~is_top_down], color, color, **parts.get_attributes(parent)))
        canvas.shapes.append(Circles(circles[is_top_down], BACKGROUND_COLOR, color, **parts.get_attributes(parent)))
    for node in spans:
        box = boxes[node]
        canvas.add_tile(box.left, box.top, _draw_node_tile(parts, node, box))
        if structure.alternative[node]:
            label = Canvas(16, 13, texts=[Text(8, 10, "or", 11, CAPTION_COLOR, "middle")])
            canvas.add_tile(box.left, box.top - 16, label)
        if structure.top_down[node]:
            dashes = _make_dashed_outline(box)
            canvas.shapes.append(LineSegments(dashes, HIGHLIGHT_COLOR, 1.4, **parts.get_attributes(node)))
    return canvas


def _assign_columns(parts: PartHierarchy, node: int, first_column: int) -> dict[int, range]:
    """Return the column range of `node` and its inner descendants, with siblings ordered by their x in the model."""
    inner_children = [child for child in parts.children[node] if parts.children[child]]
    spans: dict[int, range] = {}
    next_column = first_column
    for child in sorted(inner_children, key=lambda child: parts.structure.state[child, 0]):
        spans |= _assign_columns(parts, child, next_column)
        next_column = spans[child].stop
    spans[node] = range(first_column, next_column + (node in parts.leaves_by_parent))
    return spans


def _make_edges(parts: PartHierarchy, parent: int, boxes: dict[int, NodeBox]) -> LineSegments:
    """Return the lines from `parent` to its children."""
    parent_box = boxes[parent]
    start = parent_box.left + parent_box.width / 2, parent_box.top + parent_box.height
    child_boxes = [boxes[child] for child in parts.children[parent]]
    endpoints = np.array([[*start, box.left + box.width / 2, box.top] for box in child_boxes])
    color = parts.get_color(parent) if parts.get_part(parent) in parts.colored_parts else GRID_COLOR
    line_width = 1.2 if parts.structure.level[parent] > 1 else 0.7
    return LineSegments(endpoints, color, line_width, **parts.get_attributes(parent))


def _draw_node_tile(parts: PartHierarchy, node: int, box: NodeBox) -> Canvas:
    if parts.structure.level[node] == 1:
        return draw_node(parts, node, box.width)
    tile = draw_node_in_model(parts, node, box.width, box.height)
    tile.texts.append(Text(3, 12, parts.structure.ids[node], 10, CAPTION_COLOR))
    return tile


def _make_dashed_outline(box: NodeBox, margin: float = 1.5) -> np.ndarray:
    """Return the endpoints [dash, 4] of a dashed rectangle `margin` pixels outside `box`."""
    unit_square = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]])
    corners = unit_square * [box.width + 2 * margin, box.height + 2 * margin] + [box.left - margin, box.top - margin]
    sides = [
        np.linspace(start, end, 2 * round(float(np.abs(end - start).sum()) / DASH_PERIOD) + 2).reshape(-1, 4)
        for start, end in pairwise(corners)
    ]
    return np.concatenate(sides)
