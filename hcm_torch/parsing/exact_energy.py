"""Sparse bottom-up proposals (section 3.2), which refine a parse under the exact energy, including the ITV."""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.features.edgelets import STRIDE
from hcm_torch.model import energy
from hcm_torch.model.leaf_evidence import LeafEvidence
from hcm_torch.model.tree import Parses, Tree
from hcm_torch.ops.batch import gather_batched, select_top_k
from hcm_torch.ops.itv import compute_parent_state
from hcm_torch.ops.transforms import make_grid
from hcm_torch.parsing.config import ParserConfig


@cache
def _get_assignments(option_count: int, slot_count: int, device: torch.device) -> Tensor:
    """Return [option_count ** slot_count, slot_count]: every assignment of an option to each slot."""
    return torch.cartesian_prod(*[torch.arange(option_count)] * slot_count).to(device)


def propose_leaf_states(
    tree: Tree, evidence: LeafEvidence, initial: Parses, config: ParserConfig
) -> tuple[Tensor, Tensor]:
    """Return the best states [view, leaf, k, 4] near each leaf's state in `initial`, and their data terms."""
    device = initial.state.device
    leaves = tree.get_node_slice(0)
    angle_step = math.pi / evidence.orientation_count
    side = 2 * config.max_displacements[0] + 1
    offsets = F.pad(make_grid((side, side), device, STRIDE).flatten(0, 1), (0, 2)).repeat(3, 1)
    offsets[:, 2] = torch.arange(-1, 2, device=device).repeat_interleave(side**2) * angle_step
    states = initial.state[:, leaves, None] + offsets * initial.present[:, leaves, None, None]
    responses = evidence.sample_responses(tree, states)
    angles = initial.state[:, leaves, 2:3]
    sliding = offsets[:, 0] * angles.cos() + offsets[:, 1] * angles.sin()
    costs = config.leaf_displacement_cost * offsets.square().sum(-1) + config.leaf_sliding_cost * sliding.square()
    best = select_top_k(responses - costs, config.proposal_count)
    weights = (tree.leaf_weights * initial.present[:, leaves])[..., None]
    return gather_batched(states, best), -weights * gather_batched(responses, best)


def combine_proposals(tree: Tree, level: int, states: Tensor, energies: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the `count` best assignments of proposals to the slots of each node of `level`.

    The proposals have `states` [view, node, slot, k, 4] and subtree `energies` [view, node, slot, k]. Returns the
    proposal indices [view, node, count, slot] and the nodes' subtree energies [view, node, count].
    """
    device = states.device
    slot_count, option_count = states.shape[2:4]
    triplets = energy.get_triplet_indices(slot_count, device)
    is_occupied = tree.get_child_indices(level)[..., 0] >= 0
    rows = (tree.get_inner_slice(level), slice(len(triplets)), None)
    # [view, node, triplet, k^3, 3, 4]
    triplet_states = states[:, :, triplets[:, None], _get_assignments(option_count, 3, device)]
    costs = energy.compute_triplet_energy(triplet_states, tree.mean[rows], tree.precision[rows], level == 1)
    costs = (costs * energy.compute_triplet_weights(is_occupied)[..., None]).flatten(2)
    assignments = _get_assignments(option_count, slot_count, device)
    a, b, c = assignments[:, triplets].unbind(-1)
    cost_indices = ((torch.arange(len(triplets), device=device) * option_count + a) * option_count + b) * option_count
    total = costs[..., cost_indices + c].sum(-1)
    # An empty slot takes its first proposal at no cost.
    energies = torch.where(is_occupied[..., None], energies, torch.arange(option_count, device=device) * energy.KAPPA)
    total = total + energies[:, :, torch.arange(slot_count, device=device), assignments].sum(-1)
    best = select_top_k(-total, count)
    return assignments[best], gather_batched(total, best)


def refine_parses(tree: Tree, evidence: LeafEvidence, initial: Parses, config: ParserConfig) -> Parses:
    """Return the parses of least energy among the combinations of each node's best proposals near `initial`."""
    states, energies = propose_leaf_states(tree, evidence, initial, config)
    level_states = [states]
    level_assignments = []
    for level in range(1, tree.depth + 1):
        nodes = tree.get_node_slice(level)
        children, offsets = energy.get_selected_children(tree, initial.selected, level)
        slot_states = gather_batched(states, children.flatten(1)).unflatten(1, children.shape[1:])
        slot_states = slot_states + offsets[..., None, :]
        slot_energies = gather_batched(energies, children.flatten(1)).unflatten(1, children.shape[1:])
        assignments, energies = combine_proposals(tree, level, slot_states, slot_energies, config.proposal_count)
        energies = torch.where(initial.present[:, nodes, None], energies, tree.missing_cost[nodes, None])
        reference_states, is_occupied = energy.get_slot_reference_states(tree, level)
        positions = gather_batched(slot_states, assignments.mT).transpose(2, 3)[..., :2]
        states = compute_parent_state(positions, reference_states[:, None, :, :2], is_occupied[:, None])
        level_states.append(states)
        level_assignments.append(assignments)

    parent_indices = tree.get_parent_indices()
    final_states = [states[:, :, 0]]
    choices = torch.zeros(len(states), 1, 1, dtype=torch.long, device=states.device)
    for level in range(tree.depth - 1, -1, -1):
        parents, slots, _ = parent_indices[tree.get_node_slice(level)].unbind(1)
        parents = parents - tree.get_node_slice(level + 1).start
        choices = gather_batched(level_assignments[level], choices)[:, parents, 0, slots][..., None]
        final_states.insert(0, gather_batched(level_states[level], choices)[:, :, 0])
    return Parses(torch.cat(final_states, 1), initial.selected, initial.present, -energies[:, 0, 0])
