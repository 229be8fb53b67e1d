"""The top-down process (section 4.2): extend the root by concepts that it lacks, and add the dense boundary."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.features.edgelets import STRIDE
from hcm_torch.learning.bottom_up.search_space import AlignedSpace, get_level_geometry
from hcm_torch.learning.leaves import find_uncovered_cells, select_leaves
from hcm_torch.model.leaf_evidence import compute_signed_gradients
from hcm_torch.model.tree import MAX_SLOTS
from hcm_torch.model.tree_builder import Node
from hcm_torch.ops.filters import blur_binomial

DISTANCE_RELAXATION = 1.3  # of the prior on μ, for an extension
MAX_BOUNDARY_LEAVES = 60
MIN_BOUNDARY_RESPONSE = 0.15  # of a boundary leaf to the gradient of the shape prior
MAX_BOUNDARY_DISTANCE = 15.0  # from a boundary leaf to its parent, in model pixels
MAX_CODEWORD_LEAVES = 24
MAX_CODEWORD_DISTANCE = 30.0


def attach_children(parents: list[Node], children: list[Node], max_distance: float) -> None:
    """Add each of `children` to the nearest of `parents` within `max_distance` pixels that has an empty slot."""
    positions = {parent: parent.position for parent in parents}
    for child in children:
        position = child.position
        distances = {
            parent: math.dist(positions[parent], position) for parent in parents if len(parent.slots) < MAX_SLOTS
        }
        if distances and min(distances.values()) <= max_distance:
            child.mark_top_down()
            min(distances, key=distances.__getitem__).slots.append([child])


def extend_top_down(root: Node, vocabularies: list[list[Node]]) -> Node:
    """Return `root` with the concepts of `vocabularies`, by level from 1 and best first, that it does not contain.

    These concepts recur at their positions, so each raises the score. The tree provides the context, and the prior on
    their distance is relaxed.
    """
    root = root.copy_subtree()
    for level in range(len(root.list_levels()) - 1, 1, -1):
        occupied = {leaf.position for leaf in root.list_leaves()}
        extensions = []
        for concept in vocabularies[level - 2]:
            positions = {leaf.position for leaf in concept.list_leaves()}
            if occupied.isdisjoint(positions):
                extensions.append(concept.copy_subtree())
                occupied |= positions
        max_distance = DISTANCE_RELAXATION * STRIDE * get_level_geometry(AlignedSpace, level).max_child_distance
        attach_children(root.list_levels()[level], extensions, max_distance)
    return root


def add_boundary_leaves(root: Node, shape_prior: Tensor, orientation_count: int) -> Node:
    """Return `root` with leaves wherever the boundary of `shape_prior` [h, w] has none: the dense boundary."""
    root = root.copy_subtree()
    smoothed = blur_binomial(shape_prior[None, None])
    responses = compute_signed_gradients(smoothed, orientation_count)[0].unflatten(0, (2, -1)).amax(0)
    is_candidate = (responses == responses.amax(0)) & ((smoothed[0] - 0.5).abs() < 0.2)
    scores = responses * (is_candidate & find_uncovered_cells(root, responses, orientation_count))
    leaves = select_leaves(scores, torch.ones_like(shape_prior), MAX_BOUNDARY_LEAVES, orientation_count)
    leaves = [leaf for leaf in leaves if leaf.weight > MIN_BOUNDARY_RESPONSE]
    attach_children(root.list_levels()[1], leaves, MAX_BOUNDARY_DISTANCE)
    return root


def add_codeword_leaves(root: Node, mean_evidence: Tensor, shape_prior: Tensor, orientation_count: int) -> Node:
    """Return `root` with leaves at the peaks of the codeword channels of `mean_evidence` [channel, h, w], if any."""
    if len(mean_evidence) == orientation_count:
        return root
    root = root.copy_subtree()
    codewords = F.pad(mean_evidence[orientation_count:], (0, 0, 0, 0, orientation_count, 0))
    leaves = select_leaves(codewords, shape_prior, MAX_CODEWORD_LEAVES, orientation_count)
    attach_children(root.list_levels()[1], leaves, MAX_CODEWORD_DISTANCE)
    return root
