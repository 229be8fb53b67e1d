"""The invariant triplet vector (ITV), and the state of a parent given its children."""

import math

import torch
from torch import Tensor

from hcm_torch.ops.transfer import get_constant

ITV_SIZE = 12
MIN_SCALE = 1e-3  # A node whose children coincide has a scale of 0, and must have a finite energy.

# Of a triangle's corners: in the Jacobi vectors u x sqrt(2) and v x sqrt(6), and in the side opposite each corner.
_VECTOR_WEIGHTS = ((-1, 1, 0), (-1, -1, 2), (0, -1, 1), (1, 0, -1), (-1, 1, 0))
_CROSS = 1 / math.sqrt(3)
# Of the 16 products of (ux, vx, uy, vy): in |u|^2 + |v|^2, |u|^2 - |v|^2, twice the dot and twice the cross product.
_QUADRATIC_FORMS = (
    (1 / 2, 0, 0, 0, 0, 1 / 6, 0, 0, 0, 0, 1 / 2, 0, 0, 0, 0, 1 / 6),
    (1 / 2, 0, 0, 0, 0, -1 / 6, 0, 0, 0, 0, 1 / 2, 0, 0, 0, 0, -1 / 6),
    (0, _CROSS, 0, 0, 0, 0, 0, 0, 0, 0, 0, _CROSS, 0, 0, 0, 0),
    (0, 0, 0, _CROSS, 0, 0, -_CROSS, 0, 0, 0, 0, 0, 0, 0, 0, 0),
)


def compute_itv(triplets: Tensor, are_edgelets: bool) -> Tensor:
    """Return the similarity invariants [..., 12] of `triplets` [..., 3, 4] of states (x, y, angle, scale).

    Three components locate the triangle on Kendall's shape sphere, which distinguishes it from its mirror image and is
    smooth for collinear points. Six are the cosine and sine of each child's angle to the opposite side, doubled if the
    children `are_edgelets`, whose period is 180 degrees. Three are each child's log scale relative to the triangle.
    """
    device = triplets.device
    states = triplets.movedim((-1, -2), (0, 1)).reshape(4, 3, -1).contiguous()
    _, _, angle, scale = states
    vectors = get_constant(_VECTOR_WEIGHTS, device).to(states.dtype) @ states[:2]  # [axis, vector, triplet]
    jacobi = vectors[:, :2].flatten(0, 1)
    forms = get_constant(_QUADRATIC_FORMS, device).to(states.dtype) @ (jacobi[:, None] * jacobi).flatten(0, 1)
    squared_size = forms[0].clamp_min(1e-12)
    relative_angle = angle - torch.atan2(vectors[1, 2:], vectors[0, 2:])
    if are_edgelets:
        relative_angle = 2 * relative_angle
    relative_scale = scale.clamp_min(MIN_SCALE).log_().sub_(squared_size.log(), alpha=0.5)
    itv = torch.cat([forms[1:] / squared_size, relative_angle.cos(), relative_angle.sin(), relative_scale])
    return itv.view(ITV_SIZE, *triplets.shape[:-2]).movedim(0, -1)


def compute_parent_state(positions: Tensor, reference_positions: Tensor, valid_mask: Tensor) -> Tensor:
    """Return the state [..., 4] of a parent whose children are at `positions` [..., slot, 2] (equation 5).

    The position is the children's mean. The angle and scale are those of the least-squares similarity from
    `reference_positions` [..., slot, 2] to `positions`. `valid_mask` [..., slot] selects the occupied slots.
    """
    weights = (valid_mask / valid_mask.sum(-1, keepdim=True))[..., None]
    offsets = reference_positions - (reference_positions * weights).sum(-2, keepdim=True)
    weighted_offsets = offsets * weights
    variance = (offsets * weighted_offsets).sum((-2, -1), keepdim=True).clamp_min(1e-12)
    # [..., axis of the offsets, axis of the positions]
    moments = ((weighted_offsets / variance)[..., None] * positions[..., None, :]).sum(-3)
    real = moments[..., 0, 0] + moments[..., 1, 1]
    imaginary = moments[..., 0, 1] - moments[..., 1, 0]
    center = (positions * weights).sum(-2)
    return torch.stack([*center.unbind(-1), torch.atan2(imaginary, real), torch.hypot(real, imaginary)], -1)
