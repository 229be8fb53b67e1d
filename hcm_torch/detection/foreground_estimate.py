"""A coarse foreground posterior from colors and the undeformed shape prior, which guides the final parse."""

from dataclasses import replace

import torch
from torch import Tensor

from hcm_torch.features.image_batch import WarpedCrops
from hcm_torch.ops.filters import blur_binomial, blur_gaussian, downsample_2x, resize_maps
from hcm_torch.ops.transforms import get_size
from hcm_torch.segmentation.color_model import AppearanceModel
from hcm_torch.segmentation.segmenter import SegmentationModel

SHAPE_BLUR_SIGMA = 2.0  # evidence cells; the parts have not been located yet
INITIAL_SHAPE_WEIGHT = 0.3  # of the shape prior's log-odds, in the posterior from which the colors are estimated again
SHAPE_BLEND = 0.3  # of the shape prior in that posterior
# Smaller regions would count a part that has left the mean shape as their background.
REGION_COUNT = 2
MAX_BAND_COUNT = 4
PROBABILITY_FLOOR = 0.03
SMOOTHING_WEIGHT = 0.7  # of the binomial blur of the log-odds
SHARPNESS = 1.5


def estimate_foreground(
    crops: WarpedCrops, feature_log_odds: Tensor, class_log_odds: Tensor, model: SegmentationModel
) -> Tensor:
    """Return the foreground probability [view, 1, h, w] of `crops` at the resolution of the leaf evidence.

    `feature_log_odds` [view, 1, H, W] holds the features' unary terms at any resolution, and `class_log_odds`
    [view, 1, h, w] those of the training images' colors. The colors are estimated twice, so that the second estimate
    includes parts outside the mean shape.
    """
    config = model.config
    shape = downsample_2x(model.shape_prior)
    band_count = min(config.color.band_count, MAX_BAND_COUNT)
    color = replace(config.color, region_count=REGION_COUNT, band_count=band_count, foreground_bias=0.0)
    appearance = AppearanceModel(crops, color)
    shape_log_odds = torch.logit(blur_gaussian(shape, SHAPE_BLUR_SIGMA), PROBABILITY_FLOOR)
    learned_log_odds = resize_maps(feature_log_odds, get_size(shape)) + config.class_color_weight * class_log_odds
    log_odds = appearance.compute_log_odds(shape.expand(len(crops), -1, -1, -1)) + learned_log_odds
    posterior = torch.sigmoid(blur_binomial(log_odds) + INITIAL_SHAPE_WEIGHT * shape_log_odds)
    log_odds = appearance.compute_log_odds(torch.lerp(posterior, shape, SHAPE_BLEND))
    log_odds += learned_log_odds + config.estimate_shape_weight * shape_log_odds
    log_odds = torch.lerp(log_odds, blur_binomial(log_odds), SMOOTHING_WEIGHT)
    return torch.sigmoid(SHARPNESS * log_odds) * crops.valid_mask
