"""Objectness in detection, for a model whose shape varies too much to delimit an instance.

Such a model matches a part of an instance as readily as the whole. Objectness favors the poses that cover the whole,
and a second cut, in a larger window, extends the mask over the salient region that is connected to it.
"""

import math

import torch
from torch import Tensor

from hcm_torch.detection.parameters import ObjectModel
from hcm_torch.detection.template_matching import Proposals
from hcm_torch.features.image_batch import ImageBatch, WarpedCrops
from hcm_torch.features.objectness import compute_objectness_iou
from hcm_torch.ops.connected_components import remove_small_components
from hcm_torch.ops.filters import blur_binomial, resize_maps
from hcm_torch.ops.transforms import get_size, make_frame_grid, sample_maps, scale_pose
from hcm_torch.segmentation.color_model import AppearanceModel, ColorConfig
from hcm_torch.segmentation.cut_energy import GraphCutWeights, compute_pairwise_costs, mask_log_odds
from hcm_torch.segmentation.solver_pool import GraphCutSolver

COVERAGE_GRID = (16, 16)
COVERAGE_WEIGHT = 1.5  # raw score at an IoU of 1
WINDOW_GRID = (32, 32)
MAX_WINDOW_SCALE = 2.5  # over the model's frame
WINDOW_MARGIN = 1.2  # of the window over the salient region
MIN_SALIENT_OBJECTNESS = 0.7
OBJECTNESS_FRACTION = 0.35  # of the cut's prior; the rest is the instance's mask. Higher values drop thin parts.
PRIOR_FLOOR = 0.03
COLOR = ColorConfig(weight=0.5, region_count=1, foreground_bias=0.6)
CUT_WEIGHTS = GraphCutWeights()


def favor_covering_poses(images: ImageBatch, proposals: Proposals, model: ObjectModel) -> Proposals:
    """Add a multiple of the IoU of the mean shape with the image's objectness to `proposals` [image, k].

    Each image's best score stays the same, so that the term chooses a pose without changing whether one is detected.
    """
    weight = model.scoring.objectness_weight
    shape = resize_maps(model.segmentation.shape_prior, COVERAGE_GRID)
    points = make_frame_grid(model.frame, COVERAGE_GRID, images.device)
    coverage = compute_objectness_iou(images, proposals.poses, points, math.prod(model.frame), shape[None])
    scores = proposals.scores + COVERAGE_WEIGHT * weight * coverage
    gains = (scores.amax(1, keepdim=True) - proposals.scores.amax(1, keepdim=True)).nan_to_num()
    return Proposals(proposals.poses, scores - gains)


def _compute_window_scales(images: ImageBatch, poses: Tensor, model: ObjectModel) -> Tensor:
    """Return [view] the factor by which the frame at `poses` [view, 2, 3] must grow to contain the salient region."""
    points = make_frame_grid(model.frame, WINDOW_GRID, poses.device) * MAX_WINDOW_SCALE
    is_salient = images.sample_maps(images.objectness, poses[:, None], points)[:, 0] > MIN_SALIENT_OBJECTNESS
    scales = torch.maximum(points[..., 0].abs() / model.frame[1], points[..., 1].abs() / model.frame[0]) * 2
    return (WINDOW_MARGIN * (scales * is_salient).amax((1, 2))).clamp(1, MAX_WINDOW_SCALE)


def complete_masks(
    images: ImageBatch,
    poses: Tensor,
    masks: Tensor,
    model: ObjectModel,
    solver: GraphCutSolver,
) -> tuple[Tensor, Tensor, WarpedCrops]:
    """Return extended masks, the scales [view] of their windows over the frame, and the crops of those windows.

    `masks` [view, 1, H, W] cover the frame at `poses` [view, 2, 3]. A region that does not overlap them is dropped.
    """
    weight = model.scoring.objectness_weight
    size = get_size(masks)
    scales = _compute_window_scales(images, poses, model)
    window_poses = scale_pose(poses, scales)
    crops = images.crop_frame(window_poses, model.frame, size)
    points = make_frame_grid(model.frame, size, poses.device)
    objectness = images.sample_maps(images.objectness, window_poses[:, None], points)
    instance = sample_maps(masks, points * scales[:, None, None, None], model.frame[0] / size[0])
    prior = torch.lerp(blur_binomial(instance), objectness, OBJECTNESS_FRACTION * weight)
    log_odds = AppearanceModel(crops, COLOR).compute_log_odds(prior) + torch.logit(prior, PRIOR_FLOOR)
    completed = solver(mask_log_odds(log_odds, crops.valid_mask), compute_pairwise_costs(crops, CUT_WEIGHTS), 0.0)
    completed = remove_small_components(completed > 0, CUT_WEIGHTS.min_component_ratio, instance > 0.5)
    return completed.float(), scales, crops
