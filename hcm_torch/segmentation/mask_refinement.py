"""Local color models, with which `mask_pasting` refines a mask's boundary at the image's resolution."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hcm_torch.features.image_batch import RGB_TO_OPPONENT, WarpedCrops
from hcm_torch.ops.filters import blur_binomial, downsample_2x
from hcm_torch.ops.transfer import get_constant


@dataclass(frozen=True)
class MatteConfig:
    """Constants of boundary refinement. A model stores the values that it was learned with."""

    weight: float = 0.6  # of the local color model, relative to the blurred mask
    contrast: float = 8.0  # difference of foreground and background color at which the model has half its effect


def fit_local_color_models(crops: WarpedCrops, masks: Tensor, contrast: float) -> Tensor:
    """Return [view, 4, H / 2, W / 2]: at each position, an affine function of RGB that separates the two classes.

    It is -0.5 at the local mean color of the background of `masks` [view, 1, H, W] and 0.5 at that of the foreground,
    and shrinks toward 0 where the two differ by less than `contrast`.
    """
    foreground = downsample_2x(masks)
    color = torch.cat([downsample_2x(crops.color), torch.ones_like(foreground)], 1)
    sums = blur_binomial(blur_binomial(torch.cat([color * foreground**2, color * (1 - foreground) ** 2], 1)))
    foreground_mean, background_mean = (half[:, :3] / half[:, 3:].clamp_min(1e-4) for half in sums.chunk(2, 1))
    difference = foreground_mean - background_mean
    slope = difference / (difference.square().sum(1, keepdim=True) + contrast**2)
    offset = -(slope * (foreground_mean + background_mean)).sum(1, keepdim=True) / 2
    return torch.cat([(get_constant(RGB_TO_OPPONENT, masks.device).T @ slope.flatten(2)).view_as(slope), offset], 1)
