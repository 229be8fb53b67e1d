"""The score by which hypotheses are ranked, and its terms."""

import torch
from torch import Tensor

from hcm_torch.features.image_batch import ImageBatch
from hcm_torch.learning.frames import compute_bounds, make_cell_centers
from hcm_torch.learning.hypothesis import HypothesisBatch
from hcm_torch.ops.filters import blur_binomial
from hcm_torch.ops.statistics import compute_leave_one_out_mean
from hcm_torch.ops.transforms import get_size, make_grid, make_similarity, sample_maps, transform_points
from hcm_torch.segmentation.boundary import compute_boundary

FEATURE_GRID = (30, 30)  # cells of a frame in which patch features are compared


def compute_hypothesis_scores(terms: dict[str, Tensor], objectness_weights: Tensor) -> Tensor:
    """Favor a whole object over a part of one, and over the rectangular border of a picture within the image."""
    # The backdrop within such a picture has consistent patch features too.
    feature_weights = 2.0 * (1 - terms["rectangularity"]).relu()
    return (
        2.5 * terms["color_separation"]
        + 1.5 * objectness_weights * terms["objectness_iou"]
        + 0.12 * terms["template_margin"]
        + feature_weights * terms["feature_consistency"]
        - 1.2 * terms["rectangularity"]
    )


def compute_rectangularity(shapes: Tensor, any_angle: bool) -> Tensor:
    """Return [shape] 0 for ordinary `shapes` [shape, 1, h, w], and up to about 2 as one fills and follows its box."""
    strength, upright, slanted = compute_boundary(blur_binomial(blur_binomial(shapes))).unbind(1)
    # Four times the boundary's angle is the same on all sides of a rectangle.
    cos, sin = (torch.stack([upright**2 - slanted**2, 2 * upright * slanted]) / (strength + 1e-6)).sum((2, 3))
    angles = torch.atan2(sin, cos) * any_angle
    rotations = make_similarity(shapes.new_zeros(2), -angles / 4, torch.ones_like(angles))
    points = transform_points(rotations[:, None], make_grid(get_size(shapes), shapes.device))
    is_inside = (shapes > 0.5 * shapes.amax((2, 3), keepdim=True))[:, 0]
    low, high = compute_bounds(points, is_inside)
    box_fill = is_inside.sum((1, 2)) / (high - low + 1).prod(1)
    axis_alignment = (cos * angles.cos() + sin * angles.sin()) / strength.sum((1, 2))
    return 10 * (box_fill - 0.65).relu() * (axis_alignment - 0.3).relu()


def compute_feature_consistency(images: ImageBatch, hypotheses: HypothesisBatch) -> Tensor:
    """Return [image, hypothesis] the mean correlation of the foreground's patch features with the other images'."""
    poses, weights = hypotheses.get_views()
    points = make_cell_centers(hypotheses.frames, FEATURE_GRID)
    shapes = sample_maps(hypotheses.shape_priors, points)
    features = images.sample_maps(images.patch_features, poses, points).unflatten(0, weights.shape)
    products = features * compute_leave_one_out_mean(features, weights) * shapes
    return products.sum((2, 3, 4)) / shapes.sum((1, 2, 3)).clamp_min(1e-6)
