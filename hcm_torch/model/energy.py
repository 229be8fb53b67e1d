"""The energy of a parse (equations 2 to 5)."""

from functools import cache
from itertools import combinations

import torch
from torch import Tensor

from hcm_torch.model.leaf_evidence import LeafEvidence
from hcm_torch.model.tree import Parses, Tree
from hcm_torch.ops.batch import gather_batched
from hcm_torch.ops.itv import compute_itv, compute_parent_state

KAPPA = 1e6  # the cost of violating equation 5


@cache
def get_triplet_indices(slot_count: int, device: torch.device) -> Tensor:
    """Return all triples [triplet, 3] of `slot_count` slots, ordered so that those of fewer slots are a prefix."""
    return torch.tensor(sorted(combinations(range(slot_count), 3), key=lambda triple: triple[::-1]), device=device)


def compute_triplet_weights(is_occupied: Tensor) -> Tensor:
    """Return [..., triplet]: 1 / C(n - 1, 2) for the triples of the n slots where `is_occupied` [..., slot], else 0.

    The weights of the triples that contain a given child sum to 1.
    """
    child_count = is_occupied.sum(-1, keepdim=True)
    is_complete = is_occupied[..., get_triplet_indices(is_occupied.shape[-1], is_occupied.device)].all(-1)
    return is_complete * 2 / ((child_count - 1) * (child_count - 2))


def compute_triplet_energy(states: Tensor, mean: Tensor, precision: Tensor, are_edgelets: bool) -> Tensor:
    """Return g of equation 4: the unnormalized negative log Gaussian density of the ITV of `states` [..., 3, 4]."""
    return ((compute_itv(states, are_edgelets) - mean).square() * precision).sum(-1) / 2


def compute_data_term(tree: Tree, evidence: LeafEvidence, parses: Parses) -> Tensor:
    """Return [view, node]: equation 3 at the leaves, and the missing cost at the root of each missing subtree."""
    leaves = tree.get_node_slice(0)
    is_missing = parses.selected & ~parses.present & parses.present[:, tree.get_parent_indices()[:, 0]]
    term = torch.where(is_missing, tree.missing_cost, 0.0)
    responses = evidence.sample_responses(tree, parses.state[:, leaves, None])[..., 0]
    term[:, leaves] -= tree.leaf_weights * responses * parses.present[:, leaves]
    return term


def get_selected_children(tree: Tree, selected: Tensor, level: int) -> tuple[Tensor, Tensor]:
    """Return the children [view, node, slot] of `level` that `selected` [view, node] chooses, and state offsets.

    The offsets [view, node, slot, 4] map each child to the first alternative of its slot, so that one set of Gaussians
    serves all alternatives.
    """
    children = tree.get_child_indices(level)
    child_nodes = tree.get_node_slice(level - 1)
    choice = (selected[:, child_nodes][:, children.clamp_min(0)] & (children >= 0)).float().argmax(-1, keepdim=True)
    chosen = gather_batched(children.clamp_min(0).expand(len(selected), -1, -1, -1), choice)[..., 0]
    reference_state = tree.reference_state[child_nodes]
    return chosen, reference_state[children[..., 0].clamp_min(0)] - reference_state[chosen]


def get_slot_states(tree: Tree, parses: Parses, level: int) -> Tensor:
    """Return the states [view, node, slot, 4] in the slots of the nodes of `level`."""
    children, offsets = get_selected_children(tree, parses.selected, level)
    states = gather_batched(parses.state[:, tree.get_node_slice(level - 1)], children.flatten(1))
    return states.view_as(offsets) + offsets


def get_slot_reference_states(tree: Tree, level: int) -> tuple[Tensor, Tensor]:
    """Return the reference states [node, slot, 4] in the slots of the nodes of `level`, and which are occupied."""
    children = tree.get_child_indices(level)[..., 0]
    return tree.reference_state[tree.get_node_slice(level - 1)][children.clamp_min(0)], children >= 0


def compute_horizontal_term(tree: Tree, slot_states: Tensor, level: int) -> Tensor:
    """Return equation 4 [..., node] for the nodes of `level`, given `slot_states` [..., node, slot, 4]."""
    triplets = get_triplet_indices(tree.slot_counts[level], slot_states.device)
    rows = (tree.get_inner_slice(level), slice(len(triplets)))
    energies = compute_triplet_energy(slot_states[..., triplets, :], tree.mean[rows], tree.precision[rows], level == 1)
    return (energies * compute_triplet_weights(tree.get_child_indices(level)[..., 0] >= 0)).sum(-1)


def compute_vertical_term(tree: Tree, parent_states: Tensor, slot_states: Tensor, level: int) -> Tensor:
    """Return equation 5 [..., node]: 0 where `parent_states` [..., node, 4] follow from `slot_states`, else KAPPA."""
    reference_states, is_occupied = get_slot_reference_states(tree, level)
    expected = compute_parent_state(slot_states[..., :2], reference_states[..., :2], is_occupied)
    return KAPPA * ((parent_states - expected).abs().amax(-1) > 1e-2)


def compute_energy(tree: Tree, evidence: LeafEvidence, parses: Parses) -> Tensor:
    """Return [view, 3, node]: the data, horizontal and vertical terms, whose sum is equation 2."""
    data = compute_data_term(tree, evidence, parses)
    horizontal = torch.zeros_like(data)
    vertical = torch.zeros_like(data)
    for level in range(1, tree.depth + 1):
        nodes = tree.get_node_slice(level)
        slot_states = get_slot_states(tree, parses, level)
        horizontal[:, nodes] = compute_horizontal_term(tree, slot_states, level)
        vertical[:, nodes] = compute_vertical_term(tree, parses.state[:, nodes], slot_states, level)
    return torch.stack([data, horizontal * parses.present, vertical * parses.present], 1)
