"""Backtracking: the parse that attains the maximum of the max-sum score maps."""

import torch
from torch import Tensor

from hcm_torch.features.edgelets import STRIDE
from hcm_torch.model.leaf_evidence import LeafEvidence
from hcm_torch.model.tree import Parses, Tree
from hcm_torch.parsing.config import ParserConfig
from hcm_torch.parsing.max_sum import (
    INVALID_SCORE,
    LevelMaps,
    LevelSearch,
    compute_score_maps,
    get_alternatives,
    plan_search,
)
from hcm_torch.parsing.score_maps import find_best_displacement, sample_cells


def _find_best_in_group(maps: Tensor, groups: Tensor, group_size: int, cells: Tensor, views: Tensor) -> Tensor:
    """Return which of the `group_size` consecutive `maps` of each of `groups` [view, node] is largest at `cells`."""
    if group_size == 1:
        return torch.zeros_like(groups)
    indices = groups[..., None] * group_size + torch.arange(group_size, device=maps.device)
    return sample_cells(maps, indices, cells[:, :, None], views[..., None]).argmax(-1)


def _find_best_states(
    maps: LevelMaps, search: LevelSearch, stiffness: Tensor, predicted: Tensor, parent_angles: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the scores [view, node] of one level's nodes, and their displacements, angle indices and scale indices.

    `predicted` [view, node, 2] holds the displacements, and `parent_angles` [view, node] the angle indices, that their
    parents imply. `stiffness` is [node, 2].
    """
    views = torch.arange(len(predicted), device=predicted.device)[:, None]
    nodes = torch.arange(len(stiffness), device=predicted.device)
    groups = nodes * len(search.parent_angles) + parent_angles
    positions = (predicted + search.radius).clamp(0, 2 * search.radius)
    stiffness = stiffness.repeat_interleave(len(search.parent_angles), 0)
    scores, steps = find_best_displacement(maps.best, groups, positions, views, search.max_displacement, stiffness)
    cells = positions + steps + search.max_displacement
    rotations = _find_best_in_group(maps.rotated, groups, len(search.rotations), cells, views)
    cells = (cells + maps.joint_shifts[nodes, parent_angles, rotations]).clamp(0, 2 * search.map_radius)
    angles = search.angle_indices[parent_angles, rotations]
    scales = _find_best_in_group(maps.scaled, nodes * len(search.angles) + angles, len(search.scales), cells, views)
    return scores, cells - search.map_radius, angles, scales


def backtrack_parses(tree: Tree, score_maps: list[LevelMaps], config: ParserConfig) -> Parses:
    """Return the best parse of each view of `score_maps`. Leaves have the state that their parents predict."""
    parent_indices = tree.get_parent_indices()
    device = parent_indices.device
    searches = plan_search(config, tree.depth, device)
    view_count = score_maps[0].best.shape[-1]
    state = tree.reference_state.repeat(view_count, 1, 1)
    selected = torch.ones(state.shape[:2], dtype=torch.bool, device=device)
    present = selected.clone()
    predicted = torch.zeros(view_count, 1, 2, dtype=torch.long, device=device)
    parent_angles = predicted[..., 0]
    for level in range(tree.depth, 0, -1):
        nodes = tree.get_node_slice(level)
        maps = score_maps[level - 1]
        search = searches[level]
        scores, displacements, angles, scales = _find_best_states(
            maps, search, tree.stiffness[nodes, :2], predicted, parent_angles
        )
        if level == tree.depth:
            root_scores = scores[:, 0]
        else:
            parents, _, alternatives = parent_indices[nodes].unbind(1)
            missing_scores = -tree.missing_cost[nodes]
            siblings = get_alternatives(tree, level, parent_indices)
            sibling_scores = torch.maximum(scores, missing_scores)[:, siblings.clamp_min(0)]
            best_alternatives = sibling_scores.masked_fill(siblings < 0, INVALID_SCORE).argmax(-1)
            selected[:, nodes] = selected[:, parents] & (best_alternatives == alternatives)
            present[:, nodes] = present[:, parents] & selected[:, nodes] & (scores > missing_scores)
            is_present = present[:, nodes]
            displacements = torch.where(is_present[..., None], displacements, predicted)
            angles = torch.where(is_present, angles, search.angle_indices[parent_angles, len(search.rotations) // 2])
            scales = scales * is_present
        state[:, nodes, :2] += displacements * STRIDE
        state[:, nodes, 2] += search.angles[angles]
        state[:, nodes, 3] = search.scales[scales]

        parents, slots, _ = parent_indices[tree.get_node_slice(level - 1)].unbind(1)
        parents = parents - nodes.start
        parent_angles = angles[:, parents]
        predicted = displacements[:, parents] + maps.child_shifts[parents, parent_angles, scales[:, parents], slots]
    leaves = tree.get_node_slice(0)
    state[:, leaves, :2] += predicted * STRIDE
    state[:, leaves, 2] += searches[1].angles[parent_angles]
    for values in selected, present:
        values[:, leaves] = values[:, parent_indices[leaves, 0]]
    return Parses(state, selected, present, root_scores)


def parse_evidence(tree: Tree, evidence: LeafEvidence, config: ParserConfig) -> Parses:
    """Return the max-sum parse of each view of `evidence`."""
    return backtrack_parses(tree, compute_score_maps(tree, evidence, config), config)
