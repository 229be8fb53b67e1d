"""The boundaries of soft masks, and their agreement with image edges."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.ops.filters import blur_binomial


def compute_boundary(masks: Tensor) -> Tensor:
    """Return [n, 3, h, w]: the squared gradient of `masks` [n, 1, h, w], and its vector at twice the edge's angle."""
    padded = F.pad(masks, (1, 1, 1, 1), mode="replicate")
    gx = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]
    gy = padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
    return torch.cat([gx * gx + gy * gy, gy * gy - gx * gx, -2 * gx * gy], 1)


def compute_edge_support(masks: Tensor, edge_vectors: Tensor) -> Tensor:
    """Return [view] the mean component of `edge_vectors` [view, 2, h, w] along the boundary of `masks`."""
    boundary = compute_boundary(blur_binomial(masks))
    return (boundary[:, 1:] * edge_vectors).sum((1, 2, 3)) / boundary[:, 0].sum((1, 2)).clamp_min(1)
