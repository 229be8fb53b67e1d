"""Co-segmentation: alternate between cutting each aligned image by its own colors and averaging the masks."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hcm_torch.features.edgelets import STRIDE
from hcm_torch.features.image_batch import ImageBatch, WarpedCrops
from hcm_torch.learning.frames import compute_cell_sizes, make_cell_centers
from hcm_torch.learning.hypothesis import HypothesisBatch
from hcm_torch.learning.training_set import TrainingBatch
from hcm_torch.ops.filters import blur_binomial, downsample_2x
from hcm_torch.ops.statistics import compute_weighted_mean
from hcm_torch.ops.transforms import sample_maps
from hcm_torch.segmentation.color_model import AppearanceModel, ColorConfig
from hcm_torch.segmentation.cut_energy import (
    GraphCutWeights,
    compute_border_log_odds,
    compute_pairwise_costs,
    compute_shape_log_odds,
    mask_log_odds,
)
from hcm_torch.segmentation.solver_pool import GraphCutSolver

CELL_GRID = (72, 72)  # Every frame is divided into these cells, which are typically a little under `STRIDE` pixels.
PATCH_GRID = (CELL_GRID[0] // 2, CELL_GRID[1] // 2)
ITERATION_COUNT = 2
MIN_SHAPE_PEAK = 0.2  # below which the masks have no common region
# The shape prior has a low weight, or it would confirm itself.
CUT_WEIGHTS = GraphCutWeights(smoothness=2.0, shape_weight=0.2, min_component_ratio=0.0)


@dataclass(frozen=True)
class CosegmentationBias:
    """How readily co-segmentation extends the foreground."""

    region_count: int
    foreground_bias: float  # log-odds
    min_agreement: float  # fraction of the masks below which a cell is background
    decision_level: float  # of the features' classifier


TIGHT_BIAS = CosegmentationBias(region_count=3, foreground_bias=-0.15, min_agreement=0.15, decision_level=0.3)
WIDE_BIAS = CosegmentationBias(region_count=1, foreground_bias=0.3, min_agreement=0.05, decision_level=-0.1)


def crop_frames(images: ImageBatch, poses: Tensor, frames: Tensor) -> WarpedCrops:
    """Return the image x k crops of `CELL_GRID` that cover `frames` [k, 2] at `poses` [image, k, 2, 3]."""
    steps = (frames.prod(1) / math.prod(CELL_GRID)).sqrt()
    return images.sample_crops(poses, make_cell_centers(frames, CELL_GRID), steps)


def cosegment_images(
    batch: TrainingBatch,
    hypotheses: HypothesisBatch,
    bias: CosegmentationBias,
    color: ColorConfig,
    solver: GraphCutSolver,
) -> tuple[Tensor, Tensor]:
    """Return masks [image, hypothesis, 1, *CELL_GRID] that cover the frames, and their weighted mean over the images.

    A hypothesis whose masks have no common region gets its shape prior in place of that mean.
    """
    images = batch.images
    poses, weights = hypotheses.get_views()

    def repeat_for_images(values: Tensor) -> Tensor:
        return values.repeat(len(images), 1, 1, 1)

    points = make_cell_centers(hypotheses.frames, CELL_GRID)
    shapes = initial_shapes = sample_maps(hypotheses.shape_priors, points)
    crops = crop_frames(images, poses, hypotheses.frames)
    color = replace(color, weight=1.0, region_count=bias.region_count, foreground_bias=bias.foreground_bias)
    appearance = AppearanceModel(crops, color)
    densities = repeat_for_images(STRIDE / compute_cell_sizes(hypotheses.frames, CELL_GRID)[..., None, None])
    # A boundary's cost is proportional to its length, and a cell's log-odds to its area.
    pairwise_costs = compute_pairwise_costs(crops, CUT_WEIGHTS, densities) * densities
    patch_features = images.sample_maps(images.patch_features, poses, make_cell_centers(hypotheses.frames, PATCH_GRID))
    border_log_odds = compute_border_log_odds(crops, repeat_for_images(shapes))
    border_log_odds *= repeat_for_images(hypotheses.border_weights[:, None, None, None])
    for _ in range(ITERATION_COUNT):
        foreground = repeat_for_images(shapes)
        log_odds = appearance.compute_log_odds(foreground)
        log_odds += compute_shape_log_odds(foreground, CUT_WEIGHTS) + border_log_odds
        class_weights = downsample_2x(batch.compute_patch_class_weights(foreground, poses, points, crops.valid_mask))
        log_odds += batch.features.compute_cosegmentation_terms(
            patch_features.unflatten(0, weights.shape),
            class_weights.unflatten(0, weights.shape) * weights[..., None, None, None],
            bias.decision_level,
            CELL_GRID,
        )
        masks = solver(mask_log_odds(log_odds, crops.valid_mask), pairwise_costs, CUT_WEIGHTS.min_component_ratio)
        masks = masks.unflatten(0, weights.shape)
        mean_masks = blur_binomial(compute_weighted_mean(masks, weights)[0])
        shapes = ((mean_masks - bias.min_agreement) / (1 - 2 * bias.min_agreement)).clamp(0, 1)
    return masks, torch.where(shapes.amax((2, 3), keepdim=True) > MIN_SHAPE_PEAK, shapes, initial_shapes)
