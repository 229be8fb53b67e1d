"""Operations on the shape prior: initialization, cleaning and symmetry."""

import math

import torch
from torch import Tensor

from hcm_torch.learning.frames import MIN_INSIDE_RATIO
from hcm_torch.ops.batch import compute_soft_iou
from hcm_torch.ops.filters import blur_gaussian, dilate_maps
from hcm_torch.ops.transforms import Size, get_size, make_grid, make_similarity, sample_maps, transform_points

SYMMETRY_IOU_RANGE = (0.6, 0.8)  # IoU with the mirror image over which the mirror penalty rises from 0 to its maximum
SYMMETRY_ROTATION_DEGREES = 20.0
MAX_MIRROR_PENALTY = 0.25


def make_ellipse_priors(points: Tensor, weights: Tensor, size: Size) -> Tensor:
    """Return soft ellipses [shape, 1, *size] with the means and covariances of `points` under `weights` [shape, n].

    `points` is [shape, n, 2] or [n, 2].
    """
    weights = (weights + 1e-9)[..., None]
    weights = weights / weights.sum(1, keepdim=True)
    centers = (weights * points).sum(1, keepdim=True)
    covariances = ((points - centers) * weights).mT @ (points - centers) + 6 * torch.eye(2, device=points.device)
    xx, xy, _, yy = covariances.view(-1, 4, 1, 1).unbind(1)
    x, y = (make_grid(size, points.device) - centers[:, None]).unbind(-1)
    quadratic = yy * x**2 - 2 * xy * x * y + xx * y**2
    return 0.7 * torch.sigmoid(5 * (1.5 - (quadratic / (xx * yy - xy**2)).sqrt()))[:, None]


def keep_main_components(shapes: Tensor) -> Tensor:
    """Remove from each of `shapes` [shape, 1, H, W] what is not connected to its thickest part, such as a ruler."""
    size = get_size(shapes)
    thickness = blur_gaussian(shapes, min(size) / 12)
    support = (shapes > MIN_INSIDE_RATIO * shapes.amax((2, 3), keepdim=True)).float()
    components = (thickness >= 0.8 * thickness.amax((2, 3), keepdim=True)) * support
    for _ in range(max(size) // 3):
        components = dilate_maps(components, 2) * support
    return shapes * blur_gaussian(dilate_maps(components, max(size) // 16), 1.0)


def compute_mirror_penalty(shape_prior: Tensor) -> float:
    """Return the raw score by which a mirror image must win, which rises with the symmetry of `shape_prior`.

    Several axes are tried, because the model's frame need not be aligned with the object's axis.
    """
    frame = get_size(shape_prior)
    angles = torch.linspace(-1, 1, 5, device=shape_prior.device) * math.radians(SYMMETRY_ROTATION_DEGREES)
    rotations = make_similarity(shape_prior.new_zeros(2), angles, torch.ones_like(angles))
    points = transform_points(rotations, make_grid(frame, shape_prior.device).flatten(0, 1))
    mirrored = sample_maps(shape_prior.flip(3), points[None]).view(len(angles), 1, *frame)
    low, high = SYMMETRY_IOU_RANGE
    symmetry = (float(compute_soft_iou(shape_prior, mirrored).max()) - low) / (high - low)
    return MAX_MIRROR_PENALTY * min(max(symmetry, 0), 1)


def add_mirror_prior(mirror_penalty: float, mirror_log_prior: float) -> float:
    """Return `mirror_penalty` plus the training images' prior against mirror images, weighted by the same symmetry.

    The side of a symmetric shape is decided by weak evidence, and an error exchanges its left and right landmarks.
    """
    return mirror_penalty * (1 + max(mirror_log_prior, 0) / MAX_MIRROR_PENALTY)
