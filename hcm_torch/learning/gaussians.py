"""Estimation of the horizontal term: a diagonal Gaussian on the ITV of every triple of siblings."""

from dataclasses import replace

import torch
from torch import Tensor

from hcm_torch.features.edgelets import STRIDE
from hcm_torch.model import energy
from hcm_torch.model.tree import Parses, Tree
from hcm_torch.model.tree_builder import Node
from hcm_torch.ops.itv import ITV_SIZE, compute_itv
from hcm_torch.ops.transfer import get_constant, upload_tensor

JITTER_SAMPLE_COUNT = 32
# Standard deviations of a child's state, by the parent's level; the last entry repeats.
POSITION_JITTER = (1.5, 2.0, 3.5)  # pixels
ANGLE_JITTER = (0.3, 0.5, 0.9)  # radians. A large part, such as a neck, turns much further than a dozen images show.
SCALE_JITTER = 0.2
MIN_ITV_VARIANCE = 0.002
PRIOR_SAMPLE_COUNT = 6.0  # weight of the initial Gaussians, in images
CURVATURE_STEP = 0.2  # of the finite differences in angle and scale


def initialize_gaussians(tree: Tree, root: Node, horizontal_weight: float) -> Tree:
    """Return `tree`, the flattened `root`, with the Gaussians of its concepts' clusters.

    A dozen images underestimate a variance, so the variance that jittering the children produces is added. A triplet
    with a child that was added top-down has no cluster, and is centered on the reference state. `horizontal_weight`
    scales the precisions.
    """
    device = tree.mean.device
    mean = torch.zeros_like(tree.mean)
    variance = torch.ones_like(tree.precision)
    generator = torch.Generator().manual_seed(0)
    for level in range(1, tree.depth + 1):
        reference_states, _ = energy.get_slot_reference_states(tree, level)
        triplets = energy.get_triplet_indices(tree.slot_counts[level], device)
        index = min(level, len(POSITION_JITTER)) - 1
        sigma = torch.tensor([POSITION_JITTER[index], POSITION_JITTER[index], ANGLE_JITTER[index], SCALE_JITTER])
        noise = torch.randn(JITTER_SAMPLE_COUNT, 1, reference_states.shape[1], 4, generator=generator).clamp(-2, 2)
        rows = (tree.get_inner_slice(level), slice(len(triplets)))
        mean[rows] = compute_itv(reference_states[:, triplets], level == 1)
        jittered = compute_itv((reference_states + upload_tensor(noise * sigma, device))[..., triplets, :], level == 1)
        variance[rows] = (jittered - mean[rows]).square().mean(0) + MIN_ITV_VARIANCE
    inner_nodes = [node for level in root.list_levels()[1:] for node in level]
    moments = upload_tensor(torch.tensor([node.cluster_moments for node in inner_nodes]), device)
    mean[:, 0] += moments[:, :ITV_SIZE]
    variance[:, 0] += moments[:, ITV_SIZE:]
    return derive_stiffness(replace(tree, mean=mean, precision=horizontal_weight / variance))


def update_gaussians(tree: Tree, horizontal_weight: float, parses: Parses, weights: Tensor) -> Tree:
    """Return `tree` with its Gaussians, as a prior, updated by `parses` under `weights` [view]."""
    if not horizontal_weight:
        return tree
    mean = tree.mean.clone()
    variance = horizontal_weight / tree.precision
    for level in range(1, tree.depth + 1):
        triplets = energy.get_triplet_indices(tree.slot_counts[level], mean.device)
        rows = (tree.get_inner_slice(level), slice(len(triplets)))
        sample_weights = (weights[:, None] * parses.present[:, tree.get_node_slice(level)])[..., None, None]
        residuals = compute_itv(energy.get_slot_states(tree, parses, level)[..., triplets, :], level == 1) - mean[rows]
        total_weight = sample_weights.sum(0) + PRIOR_SAMPLE_COUNT
        shift = (sample_weights * residuals).sum(0) / total_weight
        mean[rows] += shift
        variance[rows] += (sample_weights * (residuals - shift).square()).sum(0) / total_weight
    return derive_stiffness(replace(tree, mean=mean, precision=horizontal_weight / variance))


def derive_stiffness(tree: Tree) -> Tree:
    """Return `tree` with each inner child's `stiffness` set to the curvature of its parent's horizontal term."""
    stiffness = torch.zeros_like(tree.stiffness)
    parent_indices = tree.get_parent_indices()
    device = stiffness.device
    steps = get_constant((STRIDE, STRIDE, CURVATURE_STEP, CURVATURE_STEP), device).diag()
    signs = torch.arange(-1, 2, device=device).view(3, 1, 1, 1, 1, 1)
    for level in range(2, tree.depth + 1):
        states, _ = energy.get_slot_reference_states(tree, level)
        offsets = torch.eye(states.shape[1], device=device)[:, None, None, :, None] * steps[:, None, None]
        backward, center, forward = energy.compute_horizontal_term(tree, states + signs * offsets, level)
        parents, slots, _ = parent_indices[tree.get_node_slice(level - 1)].unbind(1)
        curvature = ((forward + backward) / 2 - center).clamp_min(0)  # [slot, axis, node]
        stiffness[tree.get_node_slice(level - 1)] = curvature[slots, :, parents - tree.get_node_slice(level).start]
    stiffness[:, 2:] /= CURVATURE_STEP**2
    return replace(tree, stiffness=stiffness)
