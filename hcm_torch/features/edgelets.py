"""Edgelet responses: the strength of an edge of each orientation at each position (the data term of equation 3).

Orientation k of n is an edge along the direction k x 180 / n degrees.
"""

import math
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.features.image_batch import WarpedCrops
from hcm_torch.ops.arithmetic import compute_sqrt
from hcm_torch.ops.filters import (
    blur_and_downsample,
    blur_binomial,
    blur_gaussian,
    compute_diagonal_derivatives,
    dilate_maps,
    downsample_2x,
    resize_maps,
)
from hcm_torch.ops.transforms import get_size

STRIDE = 2  # crop pixels per cell of the edgelet responses


@dataclass(frozen=True)
class EdgeletConfig:
    """Constants of the edgelet responses. A model stores the values that it was learned with."""

    use_color: bool = True
    orientation_count: int = 8
    normalization_blur_count: int = 2  # binomial blurs of the gradient magnitude that give the local contrast
    contrast_floor: float = 2.0  # added to the local contrast; lightness runs from 0 to 100
    saturation: float = 1.0  # normalized contrast at which the response is 0.5
    orientation_bandwidth: float = 1.2  # orientation steps at which the response falls to 0
    background_weight: float = 1.0  # of the expected background response that is subtracted
    local_background_weight: float = 0.5  # of its local estimate, against the estimate over the whole crop


def _sum_channel_products(first: Tensor, second: Tensor, out: Tensor) -> None:
    """Write `(first * second).sum(1)` to `out`, without allocating the products."""
    torch.mul(first[:, 0], second[:, 0], out=out)
    for channel in range(1, first.shape[1]):
        out.addcmul_(first[:, channel], second[:, channel])


@cache
def _get_orientation_tuning(config: EdgeletConfig, device: torch.device) -> Tensor:
    """Return [orientation, 3]: the weights of a unit vector at twice the edge's angle, and of a constant 1."""
    angle_step = 2 * math.pi / config.orientation_count
    angles = torch.arange(config.orientation_count, device=device) * angle_step
    cutoff = math.cos(angle_step * config.orientation_bandwidth)
    return torch.stack([angles.cos(), angles.sin(), torch.full_like(angles, -cutoff)], 1) / (1 - cutoff)


def compute_edgelets(crops: WarpedCrops, config: EdgeletConfig) -> Tensor:
    """Return responses [view, orientation, H / 2, W / 2] in [0, 1] to `crops`, whose H and W are multiples of 4.

    The anisotropic part of the structure tensor is divided by the local contrast, saturated, and distributed over
    the orientations by a rectified cosine. Isotropic texture therefore has no response.
    """
    color = crops.color if config.use_color else crops.color[:, :1]
    # The structure tensor is computed in diagonal coordinates: the gradient is (a + b, a - b) / 8.
    a, b = compute_diagonal_derivatives(color)
    products = torch.empty_like(crops.color)
    for plane, pair in zip(products.unbind(1), ((a, a), (a, b), (b, b)), strict=True):
        _sum_channel_products(*pair, plane)
    aa, ab, bb = blur_and_downsample(products.mul_(crops.valid_mask)).div_(32).split(1, 1)
    edge_x = -2 * ab  # with `edge_y`, a vector at twice the edge's angle
    edge_y = bb - aa
    gradient_magnitude = compute_sqrt(aa + bb)
    size = get_size(gradient_magnitude)

    local_contrast = downsample_2x(gradient_magnitude)
    for _ in range(config.normalization_blur_count):
        local_contrast = blur_binomial(local_contrast)
    anisotropy = compute_sqrt((edge_x * edge_x).addcmul_(edge_y, edge_y))
    normalizer = resize_maps(local_contrast, size).add_(config.contrast_floor).square_()
    denominator = anisotropy.add(normalizer, alpha=config.saturation)
    planes = torch.cat([edge_x, edge_y, anisotropy], 1).div_(denominator)
    return F.relu_(_get_orientation_tuning(config, color.device) @ planes.flatten(2)).unflatten(2, size)


def subtract_background(responses: Tensor, valid_mask: Tensor, config: EdgeletConfig) -> Tensor:
    """Return `responses` [view, orientation, h, w] minus the expected best response near a random position.

    Clutter thereby has a mean score of about 0. `valid_mask` is [view, 1, 2 h, 2 w].
    """
    valid_mask = downsample_2x(valid_mask)
    local_maxima = dilate_maps(responses)
    local_mean = blur_gaussian(downsample_2x(local_maxima.mean(1, keepdim=True)), 2.0)
    global_mean = local_maxima.sum((2, 3), keepdim=True) / valid_mask.sum((2, 3), keepdim=True).clamp_min(1)
    background = torch.lerp(global_mean, resize_maps(local_mean, get_size(responses)), config.local_background_weight)
    return responses.sub(background, alpha=config.background_weight).mul_(valid_mask)


def compute_edge_vectors(responses: Tensor) -> Tensor:
    """Convert `responses` [view, orientation, h, w] to vectors [view, 2, h, w] at twice the edge's angle."""
    angles = torch.arange(responses.shape[1], device=responses.device) * (2 * torch.pi / responses.shape[1])
    return (torch.stack([angles.cos(), angles.sin()]) @ responses.flatten(2)).unflatten(2, responses.shape[2:])
