"""A linear discriminant (LDA) for each landmark and level, which separates it from the positions around it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.landmarks.local_features import CELL_SIZES, InstanceCrops, compute_window_features
from hcm_torch.ops.batch import TensorBatch, gather_batched
from hcm_torch.ops.transforms import make_grid

TEMPLATE_SIZE = 9  # cells
TEMPLATE_SIGMA = 3.0  # of the Gaussian taper of a template, in cells
NEGATIVE_RADIUS = 7  # cells around a landmark, from which negative patches are drawn
NEGATIVE_COUNT = 2000  # at each level
MIN_TRAINING_VIEWS = 5  # Fewer references are augmented with affine perturbations.
AUGMENTATION_STD = 0.08  # of each entry of such a perturbation's matrix
COVARIANCE_RIDGE = 10.0  # relative to the mean variance of a feature


@dataclass(frozen=True)
class LocalDetectors(TensorBatch):
    """Each reference's patches are kept, so that a discriminant can be formed for any weighting of the references."""

    templates: Tensor  # [level, reference, landmark, feature] relative to `negative_mean`
    negative_mean: Tensor  # [level, feature]
    precision: Tensor  # [level, feature, feature] the regularized inverse covariance of the negative patches


def _make_taper(channel_count: int, device: torch.device) -> Tensor:
    """Return the Gaussian weight [feature] of each entry of a flattened patch."""
    squared_radii = make_grid((TEMPLATE_SIZE, TEMPLATE_SIZE), device).square().sum(-1)
    return torch.exp(-squared_radii / (2 * TEMPLATE_SIGMA**2)).flatten().repeat(channel_count)


def _extract_patches(windows: Tensor, corners: Tensor) -> Tensor:
    """Return tapered patches [window, k, feature] of `windows` [window, channel, n, n].

    `corners` [window, k] are the flat indices of the patches' top left cells.
    """
    steps = torch.arange(TEMPLATE_SIZE, device=windows.device)
    cells = corners[..., None] + (steps[:, None] * windows.shape[3] + steps).flatten()
    patches = gather_batched(windows.flatten(2).mT, cells.flatten(1)).unflatten(1, cells.shape[1:])
    return patches.mT.flatten(2) * _make_taper(windows.shape[1], windows.device)


def train_local_detectors(crops: Sequence[InstanceCrops], points: Tensor, axes: Tensor) -> LocalDetectors:
    """Collect the patches at and around `points` [reference, landmark, 2] in each reference's crop.

    `axes` [reference, 2, 2] map the mean shape's axes to each reference's frame. The result is deterministic.
    """
    generator = torch.Generator().manual_seed(0)
    device = points.device
    landmark_count = points.shape[1]
    view_count = math.ceil(MIN_TRAINING_VIEWS / len(crops))
    window_count = view_count * landmark_count
    negative_count = math.ceil(NEGATIVE_COUNT / len(crops))
    side = TEMPLATE_SIZE + 2 * NEGATIVE_RADIUS
    center = torch.full((window_count, 1), NEGATIVE_RADIUS * (side + 1), device=device)
    templates = []
    negatives = []
    for crop, reference_points, reference_axes in zip(crops, points, axes, strict=True):
        perturbations = AUGMENTATION_STD * torch.randn(view_count, 2, 2, generator=generator)
        perturbations[0] = 0
        view_axes = reference_axes + reference_axes @ perturbations.to(device)
        centers = reference_points.expand(view_count, -1, -1)
        selected = torch.randint(window_count, (negative_count,), generator=generator).to(device)
        rows, columns = torch.randint(2 * NEGATIVE_RADIUS + 1, (2, negative_count, 1), generator=generator).to(device)
        for colors, cell_size in zip(crop.build_pyramid(), CELL_SIZES, strict=True):
            views = colors.expand(view_count, -1, -1, -1)
            windows = compute_window_features(views, crop, centers, view_axes * cell_size, side).flatten(0, 1)
            templates.append(_extract_patches(windows, center).view(view_count, landmark_count, -1).mean(0))
            negatives.append(_extract_patches(windows[selected], rows * side + columns)[:, 0])
    level_templates = torch.stack(templates).unflatten(0, (len(crops), -1)).transpose(0, 1)
    level_negatives = torch.stack(negatives).unflatten(0, (len(crops), -1)).transpose(0, 1).flatten(1, 2)
    negative_mean = level_negatives.mean(1)
    centered = level_negatives - negative_mean[:, None]
    covariance = (centered.mT @ centered).cpu() / centered.shape[1]
    variances = covariance.diagonal(dim1=1, dim2=2)
    variances += COVARIANCE_RIDGE * variances.mean(1, keepdim=True) + 1e-6
    precision = torch.cholesky_inverse(torch.linalg.cholesky(covariance)).to(device)
    return LocalDetectors(level_templates - negative_mean[:, None, None], negative_mean, precision)


def compute_responses(detectors: LocalDetectors, windows: Tensor, reference_weights: Tensor) -> Tensor:
    """Return the responses [view, landmark, m, m] of one level's `detectors` to `windows` [view, landmark, c, n, n].

    The positive class is the mean of the references under `reference_weights` [view, reference, landmark]. A response
    is 1 for that mean and 0 for the mean negative patch; m = n - TEMPLATE_SIZE + 1.
    """
    positive_mean = torch.einsum("vrl,rlf->vlf", reference_weights, detectors.templates)
    discriminants = positive_mean @ detectors.precision
    discriminants = discriminants / (discriminants * positive_mean).sum(-1, keepdim=True).clamp_min(1e-6)
    channel_count = windows.shape[2]
    filters = discriminants * _make_taper(channel_count, windows.device)
    filters = filters.view(-1, channel_count, TEMPLATE_SIZE, TEMPLATE_SIZE)
    biases = -(discriminants @ detectors.negative_mean).flatten()
    responses = F.conv2d(windows.flatten(0, 2)[None], filters, biases, groups=len(filters))
    return responses[0].unflatten(0, windows.shape[:2])
