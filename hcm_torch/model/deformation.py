"""The smooth deformation of the model's frame that a parse implies."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.model.tree import Parses, Tree
from hcm_torch.ops.itv import compute_parent_state
from hcm_torch.ops.transforms import Size, compose_transforms, make_grid, make_similarity

FLOW_STEP = 4  # pixels between the points at which the deformation is evaluated


def warp_points(tree: Tree, parses: Parses, points: Tensor, sigma: float, inverse: bool = False) -> Tensor:
    """Map `points` [view or 1, n, 2] from the model to each parse, or the reverse if `inverse`.

    The displacement is a Gaussian-weighted mean of those of the level-1 nodes; `sigma` is in model pixels.
    """
    nodes = tree.get_node_slice(1)
    source = tree.reference_state[None, nodes, :2]
    target = parses.state[:, nodes, :2]
    if inverse:
        source, target = target, source
    # The points are innermost, because a softmax over a short last dimension is slow on the CPU.
    log_priors = source.square().sum(-1) / (-2 * sigma**2) - 1e3 * ~parses.selected[:, nodes]
    log_weights = (source / sigma**2) @ points.mT + log_priors[..., None]
    return points + ((target - source).mT @ log_weights.softmax(1)).mT


def compute_flow(tree: Tree, parses: Parses, frame: Size, step: int, sigma: float, inverse: bool = False) -> Tensor:
    """Return [view, h, w, 2]: `warp_points` of the cells of `frame`, which are `step` pixels wide."""
    device = tree.reference_state.device
    coarse_grid = make_grid((frame[0] // FLOW_STEP, frame[1] // FLOW_STEP), device, FLOW_STEP)
    warped = warp_points(tree, parses, coarse_grid.flatten(0, 1)[None], sigma, inverse)
    displacement = warped.unflatten(1, coarse_grid.shape[:2]) - coarse_grid
    size = (frame[0] // step, frame[1] // step)
    displacement = F.interpolate(displacement.permute(0, 3, 1, 2), size=size, mode="bilinear")
    return make_grid(size, device, step) + displacement.permute(0, 2, 3, 1)


def fit_similarity(tree: Tree, parses: Parses) -> Tensor:
    """Return the least-squares similarity [view, 2, 3] from the reference level-1 nodes to those of each parse."""
    nodes = tree.get_node_slice(1)
    reference = tree.reference_state[nodes, :2]
    selected = parses.selected[:, nodes]
    state = compute_parent_state(parses.state[:, nodes, :2], reference, selected)
    center = (reference * selected[..., None]).sum(1) / selected.sum(1, keepdim=True)
    one = torch.ones((), device=reference.device)
    centering = make_similarity(-center, 0 * one, one)
    return compose_transforms(make_similarity(state[:, :2], state[:, 2], state[:, 3]), centering)
