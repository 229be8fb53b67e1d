"""The pairwise and shape terms of the graph cut (section 5)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.features.image_batch import WarpedCrops
from hcm_torch.features.objectness import compute_objectness, find_border_cells
from hcm_torch.ops.arithmetic import compute_sqrt
from hcm_torch.ops.batch import concatenate_chunks, split_for_cache
from hcm_torch.ops.filters import blur_binomial, downsample_2x, resize_maps
from hcm_torch.ops.transforms import get_size


@dataclass(frozen=True)
class GraphCutWeights:
    """Constants of the cut's energy. A model stores the values that it was learned with."""

    smoothness: float = 4.5  # pairwise cost between pixels of equal color
    shape_weight: float = 0.26  # of the shape prior's log-odds
    contrast_scale: float = 0.95  # color difference, over the mean difference, that halves the pairwise cost
    local_contrast_weight: float = 0.5  # of the local mean difference, against that of the whole crop
    min_pairwise_ratio: float = 0.12  # fraction of `smoothness` that remains across any edge
    foreground_probability_floor: float = 0.005  # outside the shape prior
    background_probability_floor: float = 0.02  # inside it
    min_component_ratio: float = 0.12  # smaller components, relative to the largest, are removed


def compute_pairwise_costs(crops: WarpedCrops, weights: GraphCutWeights, densities: Tensor | None = None) -> Tensor:
    """Return the contrast-sensitive Potts costs [view, 2, H, W] to each pixel's right and lower neighbors.

    `densities` [view, 2, 1, 1] holds the pixels per unit of length along x and y, if the crops are stretched.
    """
    chunks = split_for_cache(len(crops), crops.valid_mask[0].numel(), crops.color.device)
    return concatenate_chunks(
        [
            _compute_chunk_costs(crops[chunk], weights, None if densities is None else densities[chunk])
            for chunk in chunks
        ]
    )


def _compute_chunk_costs(crops: WarpedCrops, weights: GraphCutWeights, densities: Tensor | None) -> Tensor:
    padded = F.pad(crops.color, (0, 1, 0, 1), mode="replicate")
    differences = [padded[..., :-1, 1:] - crops.color, padded[..., 1:, :-1] - crops.color]
    contrast = torch.stack([difference.square_().sum(1) for difference in differences], 1)
    if densities is not None:
        contrast *= densities.square()
    magnitude = compute_sqrt(contrast).mean(1, keepdim=True)
    local_mean = resize_maps(blur_binomial(blur_binomial(downsample_2x(downsample_2x(magnitude)))), get_size(contrast))
    mean = torch.lerp(magnitude.mean((2, 3), keepdim=True), local_mean, weights.local_contrast_weight) + 0.5
    valid_mask = F.pad(crops.valid_mask, (0, 1, 0, 1))
    valid_pairs = torch.cat([valid_mask[..., :-1, 1:], valid_mask[..., 1:, :-1]], 1) * crops.valid_mask
    variance = mean.mul_(weights.contrast_scale).square_()
    costs = variance / contrast.add_(variance)
    return costs.add_(weights.min_pairwise_ratio).mul_(valid_pairs).mul_(weights.smoothness)


def compute_shape_log_odds(shape_prior: Tensor, weights: GraphCutWeights) -> Tensor:
    """Return the weighted log-odds of the foreground probabilities `shape_prior`."""
    foreground = (shape_prior + weights.foreground_probability_floor).log()
    background = (1 - shape_prior + weights.background_probability_floor).log()
    return weights.shape_weight * (foreground - background)


def compute_border_log_odds(crops: WarpedCrops, shape_prior: Tensor) -> Tensor:
    """Return foreground log-odds [view, 1, H, W] that are negative where a region continues to the crop's border.

    Where `shape_prior` [view or 1, 1, H, W] expects the object to reach the image's border, that is no source.
    """
    is_source = find_border_cells(crops.valid_mask) & (shape_prior < 0.5)
    return compute_objectness(blur_binomial(crops.color), is_source, crops.valid_mask).clamp_(-1.5, 1)


def mask_log_odds(log_odds: Tensor, valid_mask: Tensor) -> Tensor:
    """Return `log_odds` with the pixels outside the image, and ties, assigned to the background."""
    return log_odds * valid_mask - 1e-3
