"""Dense max-sum parsing (section 3.2) over position, angle and scale, with quadratic costs in place of the ITV.

A node has one score map for each angle, centered on its reference position. Its angle is absolute, so a subtree's maps
serve every angle of its ancestors. A node rotates about its joint, and its scale multiplies its children's offsets.
"""

import math
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.features.edgelets import STRIDE
from hcm_torch.model.leaf_evidence import LeafEvidence
from hcm_torch.model.tree import Tree
from hcm_torch.ops.transfer import get_constant
from hcm_torch.parsing.config import ParserConfig
from hcm_torch.parsing.score_maps import (
    compute_distance_transform,
    extract_windows,
    sum_child_windows,
)

INVALID_SCORE = -1e4  # of an empty alternative, and of an angle outside the searched range


@dataclass(frozen=True)
class LevelSearch:
    """The states that are searched on one level. Angles are in radians."""

    max_displacement: int  # cells from the parent's prediction
    radius: int  # cells from the reference position that the parent can predict
    angles: Tensor  # [angle]
    parent_angles: Tensor  # [parent angle]
    rotations: Tensor  # [rotation] relative to the parent
    angle_indices: Tensor  # [parent angle, rotation] into `angles`, clamped
    rotation_costs: Tensor  # [rotation] per unit of a node's stiffness
    rotation_penalties: Tensor  # [parent angle, rotation] 0, or -INVALID_SCORE where the index was clamped
    scales: Tensor  # [scale]
    is_rigid: bool  # whether the only angle is 0 and the only scale 1

    @property
    def map_radius(self) -> int:
        return self.radius + self.max_displacement


@dataclass(frozen=True)
class LevelMaps:
    """The score maps of one level, with what backtracking needs. The first dimension of a map is flattened."""

    child_shifts: Tensor  # [node, angle, scale, slot, 2] cells by which the node's state moves each child
    scaled: Tensor  # [node x angle x scale, H, W, view] best score of the subtree, less the cost of the scale
    joint_shifts: Tensor  # [node, parent angle, rotation, 2] cells by which rotating about the joint moves the node
    rotated: Tensor  # [node x parent angle x rotation, H, W, view] best over the scales, less the rotation's cost
    best: Tensor  # [node x parent angle, H, W, view] best over the rotations


@cache
def plan_search(config: ParserConfig, depth: int, device: torch.device) -> dict[int, LevelSearch]:
    """Return the search of each level from 1 to `depth`."""
    displacements = config.list_max_displacements(depth)
    rotations = config.list_max_rotations(depth)
    angle_step = math.radians(config.angle_step_degrees)
    is_articulated = max(rotations) > 0 or len(config.scales) > 1
    searches = {}
    parent_limit = 0
    for level in range(depth, 0, -1):
        limit = min(parent_limit + rotations[level], max(rotations))
        radius = sum(displacements[level + 1 :])
        if is_articulated and level < depth:
            # A child of the root is moved only by the root's scale, and a lower node by every joint above it.
            radius = min(radius + 3, config.max_offset) if level == depth - 1 else config.max_offset
        parent_steps = torch.arange(-parent_limit, parent_limit + 1, device=device)
        rotation_steps = torch.arange(-rotations[level], rotations[level] + 1, device=device)
        steps = parent_steps[:, None] + rotation_steps
        scales = config.scales if level > 1 else (1.0,)
        searches[level] = LevelSearch(
            max_displacement=displacements[level],
            radius=radius,
            angles=torch.arange(-limit, limit + 1, device=device) * angle_step,
            parent_angles=parent_steps * angle_step,
            rotations=rotation_steps * angle_step,
            angle_indices=steps.clamp(-limit, limit) + limit,
            rotation_costs=config.rotation_cost_ratio * (rotation_steps * angle_step).square(),
            rotation_penalties=(steps.abs() > limit) * -INVALID_SCORE,
            scales=get_constant(scales, device),
            is_rigid=limit == 0 and scales == (1.0,),
        )
        parent_limit = limit
    return searches


def rotate_vectors(vectors: Tensor, angles: Tensor) -> Tensor:
    """Rotate `vectors` [..., 2] by `angles` [...] radians, with broadcasting."""
    x, y = vectors.unbind(-1)
    cos = angles.cos()
    sin = angles.sin()
    return torch.stack([x * cos - y * sin, x * sin + y * cos], -1)


def _compute_child_shifts(tree: Tree, level: int, search: LevelSearch) -> Tensor:
    if search.is_rigid:
        return tree.children.new_zeros(tree.level_sizes[level], 1, 1, tree.slot_counts[level], 2)
    children = tree.children[tree.get_inner_slice(level), : tree.slot_counts[level], 0].clamp_min(0)
    positions = tree.reference_state[:, :2] / STRIDE
    offsets = (positions[children] - positions[tree.get_node_slice(level), None])[:, None, None]
    moved = rotate_vectors(offsets, search.angles[:, None, None]) * search.scales[:, None, None]
    return (moved - offsets).round().long()


def _sum_slots(maps: Tensor, indices: Tensor, corners: Tensor, weights: Tensor, radius: int) -> Tensor:
    """Apply `sum_child_windows` to `corners` [node, angle, scale, slot, 2] and broadcast `indices` and `weights`."""
    indices, weights = (values.expand(corners.shape[:-1]).flatten(0, 2) for values in (indices, weights))
    return sum_child_windows(maps, indices, corners.flatten(0, 2), weights, (2 * radius + 1,) * 2)


def _sum_leaves(tree: Tree, evidence: LeafEvidence, shifts: Tensor, search: LevelSearch, leaf_radius: int) -> Tensor:
    """Return the maps of level 1, in which each leaf takes its best response within `leaf_radius` cells."""
    maps = F.pad(evidence.maps, (2 * leaf_radius + 1,) * 4).permute(1, 2, 3, 0).contiguous()
    maps = compute_distance_transform(maps, leaf_radius)
    children = tree.get_child_indices(1)[..., 0]
    leaves = children.clamp_min(0)
    states = tree.reference_state[tree.get_node_slice(0)]
    channels = evidence.select_channels(tree, states[:, 2:3] + search.angles)[leaves].mT[:, :, None]
    corners = (
        evidence.locate_cells(states[:, :2])[leaves][:, None, None] + shifts + (leaf_radius + 1 - search.map_radius)
    )
    weights = tree.leaf_weights[leaves] * (children >= 0)
    return _sum_slots(maps, channels, corners, weights[:, None, None], search.map_radius)


def _sum_children(
    tree: Tree, level: int, child_maps: Tensor, shifts: Tensor, search: LevelSearch, child_search: LevelSearch
) -> Tensor:
    """Return the maps of `level`. A slot takes the best of its alternatives, each either displaced or missing."""
    child_nodes = tree.get_node_slice(level - 1)
    angle_count = len(search.angles)
    stiffness = tree.stiffness[child_nodes, :2].repeat_interleave(angle_count, 0)
    maps = compute_distance_transform(child_maps, child_search.max_displacement, stiffness)
    maps = torch.maximum(maps.unflatten(0, (-1, angle_count)), -tree.missing_cost[child_nodes, None, None, None, None])
    children = tree.get_child_indices(level)
    if children.shape[2] > 1:
        siblings = get_alternatives(tree, level - 1, tree.get_parent_indices())
        maps = maps[torch.where(siblings < 0, siblings[:, :1], siblings)].amax(1)
    first = children[:, None, None, :, 0]
    indices = first.clamp_min(0) * angle_count + torch.arange(angle_count, device=maps.device)[:, None, None]
    corners = shifts + (child_search.radius - search.map_radius)
    sums = _sum_slots(maps.flatten(0, 1), indices, corners, (first >= 0).float(), search.map_radius)
    if search.is_rigid:
        return sums
    costs = tree.stiffness[tree.get_node_slice(level), 3, None, None] * search.scales.log().square()
    return sums.sub_(costs.expand(shifts.shape[:3]).reshape(-1, 1, 1, 1))


def get_alternatives(tree: Tree, level: int, parent_indices: Tensor) -> Tensor:
    """Return [node, alternative]: the nodes in the slot of each node of `level`, indexed within it, or negative."""
    nodes = tree.get_node_slice(level)
    return tree.children[parent_indices[nodes, 0] - tree.level_sizes[0], parent_indices[nodes, 1]] - nodes.start


def _maximize_groups(maps: Tensor, group_size: int) -> Tensor:
    return maps.unflatten(0, (-1, group_size)).amax(1) if group_size > 1 else maps


def _rotate_about_joints(tree: Tree, level: int, maps: Tensor, search: LevelSearch) -> tuple[Tensor, Tensor]:
    """Return `LevelMaps.joint_shifts` and `LevelMaps.rotated` for `maps` [node x angle, H, W, view]."""
    nodes = tree.get_node_slice(level)
    node_count = tree.level_sizes[level]
    if len(search.rotations) == 1 and len(search.angles) == len(search.parent_angles):
        return search.angle_indices.new_zeros(node_count, len(search.angles), 1, 2), maps
    arms = (tree.reference_state[nodes, :2] - tree.joints[nodes])[:, None, None] / STRIDE
    parent_angles = search.parent_angles[:, None]
    shifts = (
        (rotate_vectors(arms, parent_angles + search.rotations) - rotate_vectors(arms, parent_angles)).round().long()
    )
    indices = torch.arange(node_count, device=maps.device)[:, None, None] * len(search.angles) + search.angle_indices
    rotated = extract_windows(maps, indices.flatten(), shifts.flatten(0, 2), (maps.shape[1], maps.shape[2]))
    costs = (tree.stiffness[nodes, 2, None, None] + 1e-4) * search.rotation_costs + search.rotation_penalties
    return shifts, rotated.sub_(costs.view(-1, 1, 1, 1))


def compute_score_maps(tree: Tree, evidence: LeafEvidence, config: ParserConfig) -> list[LevelMaps]:
    """Return, for each level from 1 up, its nodes' best subtree scores in every reachable state."""
    searches = plan_search(config, tree.depth, evidence.maps.device)
    levels: list[LevelMaps] = []
    for level in range(1, tree.depth + 1):
        search = searches[level]
        child_shifts = _compute_child_shifts(tree, level, search)
        if level == 1:
            scaled = _sum_leaves(tree, evidence, child_shifts, search, config.max_displacements[0])
        else:
            scaled = _sum_children(tree, level, levels[-1].best, child_shifts, search, searches[level - 1])
        joint_shifts, rotated = _rotate_about_joints(tree, level, _maximize_groups(scaled, len(search.scales)), search)
        best = _maximize_groups(rotated, len(search.rotations))
        levels.append(LevelMaps(child_shifts, scaled, joint_shifts, rotated, best))
    return levels
