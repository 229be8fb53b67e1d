"""Evidence for a common object that has no stable shape: salient regions with the same colors and textures."""

import torch
from torch import Tensor

from hcm_torch.features.image_batch import ImageBatch, WarpedCrops
from hcm_torch.ops.filters import resize_maps
from hcm_torch.ops.transforms import get_size
from hcm_torch.segmentation import color_model

HISTOGRAM_SIGMA = 0.5  # bins
NULL_AGREEMENT = 1.25  # the sum of the two coefficients in unrelated images
MAX_AGREEMENT = 0.3
MIN_SPECIFICITY = 0.1  # below which the salient regions resemble the backgrounds as much as each other
# Similarities of the background colors at which the agreement has a weight of 0 and of 1.
BACKGROUND_RANGE = (0.15, 0.3)


def _compute_similarities(bins: Tensor, class_weights: Tensor, bin_counts: tuple[int, ...]) -> Tensor:
    """Return [class, class] the mean Bhattacharyya coefficient between the histograms of two different images."""
    counts = color_model.compute_smoothed_histograms(bins, class_weights, bin_counts, HISTOGRAM_SIGMA)
    roots = color_model.normalize_histograms(counts).sqrt()
    total = roots.sum(0)
    return (total @ total.T - (roots @ roots.mT).sum(0)) / max(len(roots) * (len(roots) - 1), 1)


def compute_appearance_agreement(images: ImageBatch, config: color_model.ColorConfig) -> float:
    """Return, from 0 to `MAX_AGREEMENT`, how much more alike the salient regions of `images` are than unrelated ones.

    Gray images agree in color whatever they show, so they are no evidence. Neither are images whose
    backgrounds have random colors: any mixture of many such colors resembles any other.
    """
    if not images.objectness.shape[1]:
        return 0.0
    color = images.get_mipmap_level(2)
    size = get_size(color)
    crops = WarpedCrops(color, images.compute_content_mask(size))
    class_weights = color_model.compute_class_weights(resize_maps(images.objectness, size), crops.valid_mask)
    colors = _compute_similarities(color_model.compute_class_bins(crops, config), class_weights, color_model.CLASS_BINS)
    textures = _compute_similarities(color_model.compute_texture_bins(crops), class_weights, color_model.TEXTURE_BINS)
    similarities = colors + textures
    specificity = similarities.trace() - 2 * similarities[0, 1]
    colorfulness = color_model.compute_colorfulness(crops, config).mean()
    agreement = (similarities[0, 0] - NULL_AGREEMENT).clamp(0, MAX_AGREEMENT)
    low, high = BACKGROUND_RANGE
    agreement *= ((colors[1, 1] - low) / (high - low)).clamp(0, 1)
    return float(agreement * torch.clamp(specificity / MIN_SPECIFICITY, 0, 1) * colorfulness)
