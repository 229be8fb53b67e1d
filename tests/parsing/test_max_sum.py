import math
from functools import cache
from itertools import product

import pytest
import torch
from pytest import approx

from hcm_torch.features.edgelets import STRIDE
from hcm_torch.model.tree_builder import Node
from hcm_torch.parsing.backtracking import parse_evidence
from hcm_torch.parsing.config import ParserConfig
from tests.model.synthetic import (
    ORIENTATION_COUNT,
    SIDE,
    make_evidence,
    make_leaf,
    make_noise,
    make_parent,
    make_part,
    make_tree,
    make_triplet,
    render_leaves,
)

MAX_DISPLACEMENTS = (1, 1, 2, 1)
RIGID_CONFIG = ParserConfig(max_displacements=MAX_DISPLACEMENTS).disable_articulation()


def parse_maps(tree, maps, config):
    return parse_evidence(tree, make_evidence(maps, maps.device), config)


def make_object():
    """Return three parts, the last with an alternative."""
    return Node([[make_part(-24, -12)], [make_part(24, -12, 1)], [make_part(0, 24, 2), make_part(6, 30, 5)]])


def search_recursively(root, tree, evidence):
    """Return a function of a node and its displacement in cells that gives its score, and the root's best score."""
    levels, cells = root.list_levels(), evidence.tolist()
    depth = {node: level for level, nodes in enumerate(levels) for node in nodes}
    stiffness, missing = (
        dict(zip(depth, values.tolist(), strict=True)) for values in (tree.stiffness[:, :2], tree.missing_cost)
    )

    @cache
    def score_subtree(node, x, y):
        if not node.slots:
            row, column = (
                round(value / STRIDE) + SIDE // 2 + displacement for value, displacement in ((node.y, y), (node.x, x))
            )
            return node.weight * cells[node.channel][row][column]
        return sum(max(score_child(child, x, y) for child in slot) for slot in node.slots)

    def score_child(node, x, y):
        steps, (kx, ky) = range(-MAX_DISPLACEMENTS[depth[node]], MAX_DISPLACEMENTS[depth[node]] + 1), stiffness[node]
        actual = max(score_subtree(node, x + dx, y + dy) - kx * dx**2 - ky * dy**2 for dx, dy in product(steps, steps))
        return max(actual, -missing[node]) if node.slots and node is not root else actual

    return score_subtree, score_child(root, 0, 0)


@pytest.mark.parametrize("missing", [None, 0.55])
def test_the_best_parse_is_that_of_a_recursive_search(missing, device):
    root, generator = make_object(), torch.Generator().manual_seed(0)
    root.slots[0][0].slots.append([make_triplet(-24, -28, count=5)])
    for leaf in root.list_leaves():
        leaf.weight = 0.5 + float(torch.rand((), generator=generator))
    tree = make_tree(root, device, missing_ratio=missing)
    tree.stiffness[tree.level_sizes[0] :] = 0.2 * torch.rand(len(tree.mean), 4, generator=generator).to(device)
    evidence = make_noise(4, seed=1) ** 12
    parses = parse_maps(tree, evidence.to(device), RIGID_CONFIG).to("cpu")
    assert (parses.selected & ~parses.present).any() == (missing is not None)

    nodes, parents = [node for level in root.list_levels() for node in level], tree.get_parent_indices()[:, 0].cpu()
    tree = tree.to("cpu")
    for view in range(4):
        score_subtree, expected = search_recursively(root, tree, evidence[view])
        assert parses.score[view] == approx(expected, abs=1e-3)

        # The returned states attain that score.
        present, displacements = (
            parses.present[view],
            (parses.state[view, :, :2] - tree.reference_state[:, :2]) / STRIDE,
        )
        steps = displacements - displacements[parents] * (parents >= 0)[:, None]
        attained = (
            -(tree.stiffness[:, :2] * steps**2).sum()
            - tree.missing_cost[parses.selected[view] & ~present & present[parents]].sum()
        )
        for index in range(tree.get_node_slice(1).start, tree.get_node_slice(1).stop):
            attained += present[index] * score_subtree(nodes[index], *displacements[index].round().long().tolist())
        assert attained == approx(expected, abs=1e-3)


def test_a_displaced_part_is_followed_unless_its_stiffness_is_high(device):
    root = make_object()
    left, right, (low, _) = root.slots[0][0], root.slots[1][0], root.slots[2]
    evidence = (render_leaves(left, low) + render_leaves(right, shift=(8, 0))).to(device)
    flexible, stiff = (parse_maps(make_tree(root, device, stiffness=k), evidence, RIGID_CONFIG) for k in (0.01, 100.0))
    tree = make_tree(root, device)
    moved = (flexible.state[0] - tree.reference_state)[tree.get_node_slice(1), 0]
    assert moved[3:6].tolist() == [6, 6, 6]  # the leaves' own displacement covers the last cell
    assert flexible.score > 26.5
    assert stiff.state[0].equal(tree.reference_state)
    assert stiff.score == 18


def test_each_view_takes_the_alternative_that_it_shows(device):
    root = make_object()
    body, (first, second) = [slot[0] for slot in root.slots[:2]], root.slots[2]
    tree = make_tree(root, device, stiffness=0.1)
    parses = parse_maps(
        tree, torch.cat([render_leaves(*body, first), render_leaves(*body, second)]).to(device), RIGID_CONFIG
    )
    assert parses.selected[:, tree.get_node_slice(2)].tolist() == [[True, True, True, False], [True, True, False, True]]
    assert parses.selected[1, tree.get_node_slice(0)].tolist() == [True] * 18 + [False] * 9 + [True] * 9
    assert parses.present.equal(parses.selected)
    assert parses.score.tolist() == approx([27, 27], abs=1e-3)


def test_a_part_with_no_evidence_is_missing_at_the_position_that_its_parent_predicts(device):
    root = make_parent([make_triplet(-20, 0), make_triplet(20, 0, 1), make_triplet(0, 20, 2)])
    tree = make_tree(root, device, stiffness=0.1, missing_ratio=0.2)
    tree.stiffness[-1] = 0
    parses = parse_maps(tree, render_leaves(*root.list_levels()[1][:2], shift=(6, 0)).to(device), RIGID_CONFIG)
    assert parses.present[0].tolist() == [True] * 6 + [False] * 3 + [True, True, False, True]
    assert parses.selected.all()
    assert (parses.state[0] - tree.reference_state)[:, :2].tolist() == [[4, 0]] * 13
    assert parses.score.item() == approx(6 + 0.2 * 3, abs=1e-3)


def make_limb(x, y, degrees, length=36):
    """Return a straight level-2 node of nine leaves that extends from `x`, `y` in the direction `degrees`."""
    dx = math.cos(math.radians(degrees)) * length / 8
    dy = math.sin(math.radians(degrees)) * length / 8
    leaves = [make_leaf(x + k * dx, y + k * dy, round(degrees * ORIENTATION_COUNT / 180)) for k in range(9)]
    return make_parent([make_parent(leaves[start : start + 3]) for start in (0, 3, 6)])


@pytest.mark.parametrize("degrees", [-48, 32])
def test_a_part_rotates_about_its_joint(degrees, device):
    body = [make_part(-30, -20), make_part(-30, 20, 1)]
    tree = make_tree(make_parent([*body, make_limb(0, 0, 0)]), device, stiffness=0.01)
    rotated = make_limb(0, 0, degrees)
    maps = render_leaves(*body, rotated).to(device)
    articulated = parse_maps(tree, maps, ParserConfig(max_displacements=MAX_DISPLACEMENTS))
    assert articulated.score > 26.5
    assert parse_maps(tree, maps, RIGID_CONFIG).score < 19
    expected = torch.tensor([leaf.position for leaf in rotated.list_leaves()], device=device)
    assert (articulated.state[0, 18:27, :2] - expected).abs().max() <= 4
    assert articulated.state[0, -2, 2].item() == approx(math.radians(degrees), abs=0.3)


def test_a_part_scales_the_offsets_of_its_children(device):
    body = [make_part(-30, -20), make_part(-30, 20, 1)]
    limbs = [make_parent([make_triplet(20, offset) for offset in (-length, 0, length)]) for length in (20, 30)]
    tree = make_tree(make_parent([*body, limbs[0]]), device, stiffness=0.01)
    config = ParserConfig(max_displacements=(0, 0, 1), max_rotations=(0,), scales=(1.0, 1.5))
    parses = parse_maps(tree, render_leaves(*body, limbs[1]).to(device), config)
    assert parses.state[0, tree.get_node_slice(2), 3].tolist() == [1, 1, 1.5]
    assert parses.score > 26.9
