"""Objectness: the geodesic color distance from the border, which is small wherever the background is connected to it.

The measure follows Wei, Wen, Zhu and Sun, "Geodesic Saliency Using Background Priors" (ECCV 2012).
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.features.image_batch import ImageBatch
from hcm_torch.ops.arithmetic import compute_sqrt
from hcm_torch.ops.filters import blur_binomial, dilate_maps, resize_maps
from hcm_torch.ops.transforms import get_scale

IMAGE_GRID = (96, 96)
SWEEP_COUNT = 2  # Each sweep allows two more turns in a path.
FIXED_POINT_UNIT = 16  # Integer sums are deterministic on CUDA.
MAX_DISTANCE = 1 << 24
MIN_STEP = 0.5  # color difference that is added to the typical one, below which a step costs nothing
THRESHOLD_ITERATIONS = 3
OBJECTNESS_GAIN = 3.0  # log-odds per unit of `compute_objectness`


def find_border_cells(valid_mask: Tensor, radius: int = 2) -> Tensor:
    """Return [view, 1, H, W]: whether a cell is outside `valid_mask`, or within `radius` of its or the map's edge."""
    return dilate_maps(F.pad(1 - valid_mask, (1, 1, 1, 1), value=1.0), radius)[..., 1:-1, 1:-1] > 0


def compute_geodesic_distance(color: Tensor, is_source: Tensor) -> Tensor:
    """Return [view, 1, H, W] the least sum of color steps along a path from a cell where `is_source`.

    `color` is [view, channel, H, W]. A step costs its excess over the view's typical step, so texture and noise add
    little. Along a row with cumulative costs C, the distance is C + cummin(d - C); rows and columns alternate.
    """
    steps = torch.stack([color.diff(dim=axis, prepend=color.narrow(axis, 0, 1)) for axis in (2, 3)])
    steps = compute_sqrt(steps.square_().sum(2, keepdim=True))
    typical_step = steps.mean(0).sqrt_().mean((2, 3), keepdim=True).square_() + MIN_STEP
    costs = steps.sub_(typical_step).relu_().mul_(FIXED_POINT_UNIT).int()
    totals = {axis: cost.cumsum(axis, dtype=torch.int32) for axis, cost in zip((2, 3), costs, strict=True)}
    distance = (~is_source).int() * MAX_DISTANCE
    for _ in range(SWEEP_COUNT):
        for axis, total in totals.items():
            forward = distance.sub_(total).cummin(axis).values.add_(total, alpha=2)
            distance = forward.flip(axis).cummin(axis).values.flip(axis).sub_(total)
    return distance / FIXED_POINT_UNIT


def compute_objectness(color: Tensor, is_source: Tensor, valid_mask: Tensor) -> Tensor:
    """Return [view, 1, H, W] the square root of `compute_geodesic_distance`, standardized within `valid_mask`.

    Two-means clustering splits the values. The result is -1 at the mean of the lower cluster and 1 at the upper one's.
    """
    values = compute_sqrt(compute_geodesic_distance(color, is_source)).mul_(valid_mask)
    moments = torch.cat([values, valid_mask], 1)
    totals = moments.sum((2, 3), keepdim=True)
    threshold = totals[:, :1] / totals[:, 1:].clamp_min(1)
    for _ in range(THRESHOLD_ITERATIONS):
        upper_totals = (moments * (values > threshold)).sum((2, 3), keepdim=True)
        sums, areas = torch.stack([totals - upper_totals, upper_totals]).split(1, 2)
        means = sums / areas.clamp_min(1)
        threshold = means.mean(0)
    lower_mean, upper_mean = means
    return (values - threshold) * (2 / (upper_mean - lower_mean).clamp_min(0.5))


def compute_image_objectness(images: ImageBatch) -> Tensor:
    """Return maps [image, 1, *IMAGE_GRID] from 0 to 1 that cover the images, with their borders as the sources."""
    color = blur_binomial(resize_maps(images.get_mipmap_level(2), IMAGE_GRID))
    valid_mask = images.compute_content_mask(IMAGE_GRID)
    objectness = compute_objectness(color, find_border_cells(valid_mask), valid_mask)
    return blur_binomial(torch.sigmoid(OBJECTNESS_GAIN * objectness) * valid_mask)


def compute_objectness_iou(
    images: ImageBatch, poses: Tensor, points: Tensor, frame_area: Tensor | float, masks: Tensor
) -> Tensor:
    """Return [image, k] the IoU of each whole image's objectness with `masks` at `poses` [image, k, 2, 3].

    `masks` [image or 1, k or 1, 1, h, w] are given at `points`, which divide a frame of `frame_area` pixels evenly.
    The IoU is 0 if the images' objectness has no channel.
    """
    samples = images.sample_maps(images.objectness, poses, points).unflatten(0, poses.shape[:2])
    intersections = (samples * masks).mean((3, 4)).sum(2)
    salient_areas = images.objectness.mean((2, 3)).sum(1) * images.extent.prod(1)
    salient_fractions = salient_areas[:, None] / (get_scale(poses).square() * frame_area)
    return intersections / (salient_fractions + masks.mean((2, 3, 4)) - intersections).clamp_min(1e-6)
