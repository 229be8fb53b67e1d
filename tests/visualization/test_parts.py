import dataclasses
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hcm_torch.visualization.canvas import Circles, LineSegments
from hcm_torch.visualization.colors import BACKGROUND_COLOR, HIGHLIGHT_COLOR, TEXT_COLOR
from hcm_torch.visualization.figures.parses import Scene, draw_parses
from hcm_torch.visualization.figures.tree import draw_tree
from hcm_torch.visualization.parts import PartHierarchy


@pytest.mark.parametrize(("node_counts", "level"), [((120, 30, 10, 3, 1), 2), ((27, 9, 3, 1), 1), ((3, 1), 1)])
def test_level_with_about_ten_nodes_is_colored(synthetic, node_counts, level):
    parts = PartHierarchy(synthetic.make_structure(node_counts))
    assert parts.colored_parts == np.flatnonzero(parts.structure.level == level).tolist()
    assert len({parts.get_color(node) for node in parts.colored_parts}) == node_counts[level]


def test_node_has_the_color_of_its_part(structure):
    parts = PartHierarchy(structure)
    get_node = structure.ids.index
    assert parts.leaves[get_node("2.1")] == list(range(12, 24))
    assert (
        parts.get_color(12)
        == parts.get_color(get_node("1.5"))
        == parts.get_color(get_node("2.1"))
        != parts.get_color(11)
    )
    assert parts.get_color(get_node("3.0")) == TEXT_COLOR
    assert parts.get_attributes(get_node("1.5")) == {"part": "1.5", "lineage": "1.5 2.1 3.0 4.0"}


def test_parse_draws_each_present_leaf_with_its_position_angle_and_color(synthetic, structure):
    parts = PartHierarchy(structure)
    result = synthetic.make_result(structure, size=(800, 300))
    segments = [
        shape for shape in draw_parses(parts, Scene.from_result(result)).shapes if isinstance(shape, LineSegments)
    ]
    endpoints = np.concatenate([shape.endpoints for shape in segments])
    leaves = result.detections[0].state[1:120]
    assert (endpoints[:, :2] + endpoints[:, 2:]) / 2 == pytest.approx(leaves[:, :2] * 288 / 800 + [0, 54])
    assert np.degrees(np.arctan2(*(endpoints[:, 2:] - endpoints[:, :2]).T[::-1])) == pytest.approx(leaves[:, 2])
    assert [shape.color for shape in segments for _ in shape.endpoints] == [
        parts.get_color(leaf) for leaf in range(1, 120)
    ]


def test_tree_marks_top_down_nodes_and_alternatives(structure):
    structure = dataclasses.replace(structure, alternative=(np.array(structure.ids) == "2.8").astype(int))
    parts = PartHierarchy(structure)
    canvas = draw_tree(parts)
    assert sum(shape.color == HIGHLIGHT_COLOR for shape in canvas.shapes) == 6 + 2
    assert sum(len(shape.circles) for shape in canvas.shapes if shape.color == BACKGROUND_COLOR) == 24
    assert canvas.render_svg().count(">or<") == 1
    assert [leaf for leaf in range(120) if parts.is_alternative(leaf)] == list(range(96, 108))


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(2, 40), st.sets(st.integers(0, 3)))
def test_tree_draws_every_node_without_overlap(synthetic, group_count, reparented):
    """`reparented` selects leaves whose parent is above level 1, as after top-down extension."""
    structure = synthetic.make_structure((3 * group_count, group_count, -(-group_count // 4), 1))
    for group in reparented & set(range(group_count)):
        structure.parent[3 * group] = len(structure.ids) - 1 - group % 2
    canvas = draw_tree(PartHierarchy(structure))
    assert sorted(tile.part for _, _, tile in canvas.tiles) == sorted(structure.ids[3 * group_count :])
    assert sum(len(shape.circles) for shape in canvas.shapes if isinstance(shape, Circles)) == 3 * group_count
    assert all(x >= 0 and x + tile.width <= canvas.width for x, _, tile in canvas.tiles)
    for (x, y, a), (u, v, b) in combinations(canvas.tiles, 2):
        assert x + a.width <= u or u + b.width <= x or y + a.height <= v or v + b.height <= y
