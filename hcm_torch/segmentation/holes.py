"""Filling the holes that markings, such as a sign's letters, leave in a mask."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.ops.connected_components import remove_small_components
from hcm_torch.ops.filters import blur_gaussian, resize_maps
from hcm_torch.ops.transforms import get_size

PRIOR_SIGMA = 1.5  # model pixels; removes thin minima of the shape prior that holes in the training masks cause


def fill_holes(masks: Tensor, shape_prior: Tensor, min_prior: float) -> Tensor:
    """Return `masks` [view, 1, H, W] with their holes filled where `shape_prior` [1, 1, h, w] exceeds `min_prior`.

    A real hole, as in a cup's handle, recurs in the training images, and so has a low prior.
    """
    is_background = F.pad(masks, (1, 1, 1, 1)) == 0
    is_border = F.pad(torch.zeros_like(masks), (1, 1, 1, 1), value=1.0) > 0
    is_outside = remove_small_components(is_background, 0.5, is_border)[..., 1:-1, 1:-1]
    is_expected = resize_maps(blur_gaussian(shape_prior, PRIOR_SIGMA), get_size(masks)) > min_prior
    return masks.masked_fill(is_expected & ~is_outside, 1.0)
