"""Small trees and their evidence. Maps have an odd side, so that even coordinates are the centers of cells."""

from dataclasses import replace

import torch

from hcm_torch.features.edgelets import STRIDE
from hcm_torch.model import energy
from hcm_torch.model.leaf_evidence import LeafEvidence
from hcm_torch.model.tree import Parses
from hcm_torch.model.tree_builder import Node, flatten_tree
from hcm_torch.ops.itv import compute_itv, compute_parent_state

ORIENTATION_COUNT = 8
SIDE = 61
OFFSETS = ((-4, -2), (4, -2), (0, 4), (6, 6), (-6, 6), (0, -8))


def make_leaf(x, y, channel=0):
    return Node(x=x, y=y, channel=channel % ORIENTATION_COUNT, weight=1.0, mean_response=1.0)


def make_parent(children):
    return Node([[child] for child in children])


def make_triplet(x, y, channel=0, count=3):
    """Return a level-1 node, which is at `x`, `y` if it has three leaves."""
    return make_parent([make_leaf(x + dx, y + dy, channel + 2 * k) for k, (dx, dy) in enumerate(OFFSETS[:count])])


def make_part(x, y, channel=0):
    """Return a level-2 node at `x`, `y`."""
    return make_parent([make_triplet(x + 2 * dx, y + 2 * dy, channel + k) for k, (dx, dy) in enumerate(OFFSETS[:3])])


def make_tree(root, device, precision=1.0, stiffness=0.0, missing_ratio=None):
    """Return the flattened `root`, with Gaussians that are centered on its reference state."""
    tree = flatten_tree(root, ORIENTATION_COUNT, missing_ratio, device)
    for level in range(1, tree.depth + 1):
        triplets = energy.get_triplet_indices(tree.slot_counts[level], device)
        states, _ = energy.get_slot_reference_states(tree, level)
        tree.mean[tree.get_inner_slice(level), : len(triplets)] = compute_itv(states[:, triplets], level == 1)
    return replace(tree, precision=tree.precision + precision, stiffness=tree.stiffness + stiffness)


def render_leaves(*nodes, shift=(0, 0)):
    """Return maps [1, orientation, SIDE, SIDE] that are 1 at the leaves of `nodes`, and 0 elsewhere."""
    maps = torch.zeros(1, ORIENTATION_COUNT, SIDE, SIDE)
    for leaf in (leaf for node in nodes for leaf in node.list_leaves()):
        x, y = (
            round((value + offset) / STRIDE) + SIDE // 2 for value, offset in zip(leaf.position, shift, strict=True)
        )
        maps[0, leaf.channel, y, x] = 1
    return maps


def make_noise(view_count, seed):
    return torch.rand(view_count, ORIENTATION_COUNT, SIDE, SIDE, generator=torch.Generator().manual_seed(seed))


def make_evidence(maps, device):
    return LeafEvidence(maps.to(device), ORIENTATION_COUNT)


def make_parses(tree, leaf_states):
    """Return complete parses with `leaf_states` [view, leaf, 4], whose parents satisfy equation 5."""
    state = tree.reference_state.repeat(len(leaf_states), 1, 1)
    state[:, tree.get_node_slice(0)] = leaf_states
    selected = torch.ones_like(state[..., 0], dtype=torch.bool)
    parses = Parses(state, selected, selected.clone(), state.new_zeros(len(state)))
    for level in range(1, tree.depth + 1):
        reference, is_occupied = energy.get_slot_reference_states(tree, level)
        positions = energy.get_slot_states(tree, parses, level)[..., :2]
        state[:, tree.get_node_slice(level)] = compute_parent_state(positions, reference[..., :2], is_occupied)
    return parses


def make_reference_parses(tree, view_count=1):
    return make_parses(tree, tree.reference_state[tree.get_node_slice(0)].expand(view_count, -1, -1))
