"""A point distribution model of the references' labels, which corrects the landmarks that were located imprecisely.

A shape is an affine image of the mean shape plus a Gaussian deviation (Cootes, Taylor, Cooper and Graham, 1995). A
located landmark observes it with Student's t noise, whose covariance is estimated from leave-one-out errors, so that
a landmark that slides along an edge is corrected along that edge. Lengths are in model pixels.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from hcm_torch.landmarks.shape_fitting import compute_nonaffine_residuals
from hcm_torch.ops.batch import TensorContainer

MIN_REFERENCE_COUNT = 5  # references that must have a landmark for it to be modeled
KERNEL_WEIGHT = 0.3  # of a stationary kernel in the shape covariance, whose sample estimate has a low rank
KERNEL_LENGTH = 25.0
SHIFT_VARIANCE = 25.0  # of the affine map that remains after the least-squares fit
LINEAR_VARIANCE = 0.025
ISOTROPIC_REFERENCE_COUNT = 3.0  # weight with which a landmark's noise covariance is shrunk toward an isotropic one
MIN_NOISE_FRACTION = 0.02
MIN_VARIANCE = 1e-3
UNCERTAINTY_EXPONENT = 3.0  # with which the noise variance grows with a landmark's relative uncertainty
DEGREES_OF_FREEDOM = 2.0
ITERATION_COUNT = 4  # of iteratively reweighted least squares
VARIANCE_RATIO = 0.88  # of predictions to labels that the gains restore; the labels also have noise of their own
GAIN_POOLING = 0.5  # weight of the median landmark's variances in each landmark's gain
MAX_GAIN = 1.3  # A larger gain amplifies mostly errors.
MAX_AMPLIFIED_UNCERTAINTY = 0.12  # that a gain may add to the landmarks' mean uncertainty


@dataclass(frozen=True)
class ShapeModel(TensorContainer):
    """The prior of a shape's deviation from the mean shape, and the noise of located landmarks."""

    mean_shape: Tensor  # [landmark, 2]
    is_modeled: Tensor  # [landmark]
    covariance: Tensor  # [landmark x 2, landmark x 2]
    noise_covariances: Tensor  # [landmark, 2, 2] at `mean_uncertainty`
    mean_uncertainty: Tensor  # [landmark]


def _compute_deviations(mean_shape: Tensor, shapes: Tensor, is_valid: Tensor) -> Tensor:
    """Return the non-affine residuals [view, landmark, 2] of `shapes`, with 0 where not `is_valid` [view, landmark]."""
    return compute_nonaffine_residuals(mean_shape, shapes, is_valid.float()) * is_valid[..., None]


def find_modeled_landmarks(is_valid: Tensor) -> Tensor:
    """Return [landmark]: whether `is_valid` [reference, landmark] has enough references to estimate its statistics."""
    return is_valid.sum(0) >= MIN_REFERENCE_COUNT


def fit_shape_model(labeled: Tensor, located: Tensor, uncertainty: Tensor, is_valid: Tensor) -> ShapeModel:
    """Estimate a model from the labels `labeled` and their leave-one-out estimates `located` [reference, landmark, 2].

    `uncertainty` and `is_valid` are [reference, landmark]. The modeled landmarks are those with a valid label.
    """
    counts = is_valid.sum(0).clamp_min(1)
    mean_shape = (labeled * is_valid[..., None]).sum(0) / counts[:, None]
    deviations = _compute_deviations(mean_shape, labeled, is_valid)
    located_deviations = _compute_deviations(mean_shape, located, is_valid)
    # Errors that do not correlate with the estimates are noise of the labels or shrinkage, which no prior removes.
    deviation_errors = located_deviations - deviations
    noise_fraction = (deviation_errors * located_deviations).sum() / deviation_errors.square().sum().clamp_min(1e-6)

    mean_uncertainty = torch.where(is_valid.any(0), (uncertainty * is_valid).sum(0) / counts, 1)
    errors = (located - labeled) * is_valid[..., None]
    errors = errors / (uncertainty / mean_uncertainty)[..., None] ** (UNCERTAINTY_EXPONENT / 2)
    scatter = torch.einsum("rli,rlj->lij", errors, errors)
    isotropic_variances = errors.square().sum((0, 2)) / (2 * counts)
    scatter += ISOTROPIC_REFERENCE_COUNT * isotropic_variances[:, None, None] * torch.eye(2)
    noise = noise_fraction.clamp(MIN_NOISE_FRACTION, 1) * scatter / (counts + ISOTROPIC_REFERENCE_COUNT)[:, None, None]
    covariance = _estimate_shape_covariance(mean_shape, deviations, is_valid)
    return ShapeModel(mean_shape, is_valid.any(0), covariance, noise + MIN_VARIANCE * torch.eye(2), mean_uncertainty)


def _estimate_shape_covariance(mean_shape: Tensor, deviations: Tensor, is_valid: Tensor) -> Tensor:
    """Return the sample covariance of `deviations` [reference, landmark, 2] plus stationary and affine kernels."""
    is_modeled = is_valid.any(0)
    modeled_count = is_modeled.sum().clamp_min(1)
    samples = (deviations / (is_valid.sum(0) - 1).clamp_min(1).sqrt()[:, None]).flatten(1)
    mean_variance = samples.square().sum() / (2 * modeled_count)
    positions = mean_shape - mean_shape.sum(0) / modeled_count
    identity = torch.eye(len(positions))
    squared_distances = (positions[:, None] - positions).square().sum(-1)
    stationary = torch.exp(-squared_distances / (2 * KERNEL_LENGTH**2)) + identity / 2
    kernel = KERNEL_WEIGHT * mean_variance * stationary + SHIFT_VARIANCE + LINEAR_VARIANCE * positions @ positions.T
    kernel = torch.where(is_modeled[:, None] & is_modeled, kernel, identity)
    return (1 - KERNEL_WEIGHT) * samples.T @ samples + torch.kron(kernel, torch.eye(2))


def regularize_shapes(model: ShapeModel, located: Tensor, uncertainty: Tensor) -> Tensor:
    """Return the posterior modes of the shapes `located` [view, landmark, 2] with `uncertainty` [view, landmark].

    A landmark that is not modeled keeps its position and affects no other.
    """
    deviations = _compute_deviations(model.mean_shape, located, model.is_modeled.expand_as(uncertainty))
    noise_scales = (uncertainty / model.mean_uncertainty) ** UNCERTAINTY_EXPONENT
    identity = torch.eye(located.shape[1], device=located.device)
    weights = torch.ones_like(uncertainty)
    for _ in range(ITERATION_COUNT):
        blocks = model.noise_covariances * (noise_scales / weights)[..., None, None]
        noise = (blocks[:, :, :, None] * identity[:, None, :, None]).flatten(3).flatten(1, 2)
        # `solve_ex` does not synchronize a GPU.
        coefficients = torch.linalg.solve_ex(model.covariance + noise, deviations.flatten(1)[..., None])[0]
        corrections = (noise @ coefficients).view_as(located)
        squared_distances = (corrections * coefficients.view_as(located)).sum(-1) / weights  # Mahalanobis
        weights = (DEGREES_OF_FREEDOM + 2) / (DEGREES_OF_FREEDOM + squared_distances)
    shapes: Tensor = located - corrections
    return shapes


def fit_shape_gains(
    mean_shape: Tensor, predicted: Tensor, labeled: Tensor, is_valid: Tensor, mean_uncertainty: float
) -> Tensor:
    """Return [landmark] the factors on predicted deviations from `mean_shape` that restore their variance.

    `predicted` (by leave-one-out) and `labeled` are [reference, landmark, 2]. A landmark without an entry in
    `is_valid` [reference, landmark] has a gain of 1. The higher `mean_uncertainty` is, the less is restored.
    """
    labeled_deviations = _compute_deviations(mean_shape, labeled, is_valid)
    deviations = torch.stack([labeled_deviations, _compute_deviations(mean_shape, predicted, is_valid)])
    # `mean_shape` includes the reference itself; measure both deviations from the mean of the others.
    deviations = deviations + labeled_deviations / (is_valid.sum(0) - 1).clamp_min(1)[:, None]
    variances = deviations.square().sum((1, 3))
    variances = variances + GAIN_POOLING * variances.median(1, keepdim=True).values + 1e-6
    max_gain = min(MAX_GAIN, 1 + MAX_AMPLIFIED_UNCERTAINTY / mean_uncertainty)
    gains = (VARIANCE_RATIO * variances[0] / variances[1]).sqrt().clamp(1, max_gain)
    return torch.where(is_valid.any(0), gains, 1)


def apply_shape_gains(model: ShapeModel, shapes: Tensor, gains: Tensor) -> Tensor:
    """Scale the non-affine deviations of `shapes` [view, landmark, 2] from the mean shape by `gains` [landmark]."""
    deviations = _compute_deviations(model.mean_shape, shapes, model.is_modeled.expand(len(shapes), -1))
    return shapes + (gains - 1)[:, None] * deviations
