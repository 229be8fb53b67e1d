"""Leave-one-out validation of the references: inconsistent labels, and calibration of shapes and errors."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hcm_torch.detection.parameters import ModelParameters
from hcm_torch.landmarks.shape_model import (
    ShapeModel,
    apply_shape_gains,
    find_modeled_landmarks,
    fit_shape_gains,
    fit_shape_model,
    regularize_shapes,
)
from hcm_torch.landmarks.transfer import (
    AlignedInstances,
    LandmarkEstimates,
    LandmarkModel,
    LandmarkReferences,
    transfer_landmarks,
)

MIN_CONSENSUS_COUNT = 3  # references that must have a landmark for a majority to exist
GROSS_DISTANCE = 15.0  # model pixels from the other references, beyond which a label is not used to check them
OUTLIER_RATIO = 8.0  # of a label's leave-one-out error to the landmark's median error
MIN_OUTLIER_DISTANCE = 6.0  # model pixels
SWAP_RATIO = 2.5  # by which exchanging two labels must reduce both of their errors
BIAS_FRACTION = 0.6  # of a landmark's median leave-one-out error that is subtracted; the rest is sampling noise
PRIOR_REFERENCE_COUNT = 2.0  # weight with which a landmark's error scale is shrunk toward that of all landmarks


@dataclass(frozen=True)
class CrossValidation:
    """The result of predicting each reference from the others. All tensors are on the CPU."""

    residuals: Tensor  # [reference, landmark, 2] in the reference's normalized frame; 0 where not `is_validated`
    is_validated: Tensor  # [reference, landmark] labeled there and on another reference
    is_inconsistent: Tensor  # [reference, landmark]
    is_swapped: Tensor  # [reference, landmark, landmark] symmetric
    is_usable: Tensor  # [reference, landmark] labeled, and not contradicted by a majority
    uncertainty_offset: float  # added to `LandmarkEstimates.uncertainty` for unmodeled errors, such as label noise
    error_scales: Tensor  # [landmark] expected error per unit of uncertainty plus `uncertainty_offset`
    shape_model: ShapeModel
    gains: Tensor  # [landmark] factor on a predicted deviation from the mean shape
    biases: Tensor  # [landmark, 2] subtracted from predictions, in the normalized frame


def cross_validate(
    instances: Sequence[AlignedInstances], model: LandmarkModel, parameters: ModelParameters
) -> CrossValidation:
    """Predict the landmarks of each reference, whose instance is in `instances`, from the other references."""
    references = model.references.to("cpu")
    is_labeled = references.is_labeled
    label_counts = is_labeled.sum(0)
    is_validated = is_labeled & (label_counts > 1)
    has_consensus = is_labeled & (label_counts >= MIN_CONSENSUS_COUNT)
    is_plausible = is_labeled & ~(has_consensus & _find_gross_outliers(references))
    rows = []
    for index, instance in enumerate(instances):
        is_other = (torch.arange(len(instances)) != index)[:, None]
        is_training = _replace_empty_columns(is_plausible & is_other, is_labeled & is_other)
        is_training = _replace_empty_columns(is_training, is_labeled)
        rows.append(transfer_landmarks(instance, model, is_training[None].to(parameters.device), parameters))
    estimates = LandmarkEstimates.cat(rows).to("cpu")

    distances = (estimates.points - references.points).norm(dim=-1) * is_validated
    median_distances = distances.masked_fill(~is_validated, torch.nan).nanmedian(0).values
    is_swapped = find_swapped_labels(estimates.points, references.points, is_validated)
    threshold = (OUTLIER_RATIO * median_distances).clamp_min(MIN_OUTLIER_DISTANCE)
    is_outlier = distances > torch.where(has_consensus, threshold, GROSS_DISTANCE)
    is_inconsistent = is_outlier | is_swapped.any(2)
    is_usable = _replace_empty_columns(is_labeled & ~(is_inconsistent & has_consensus), is_labeled)

    is_training = is_usable & find_modeled_landmarks(is_usable)
    shape_model = fit_shape_model(references.points, estimates.points, estimates.uncertainty, is_training)
    regularized = _regularize_held_out_shapes(references.points, estimates, is_training)
    mean_uncertainty = float(estimates.uncertainty.mean())
    gains = fit_shape_gains(shape_model.mean_shape, regularized, references.points, is_training, mean_uncertainty)
    residuals = apply_shape_gains(shape_model, regularized, gains) - references.points
    biases = estimate_biases(residuals, is_training)
    residuals = (residuals - biases) * is_validated[..., None]
    offset = mean_uncertainty if is_validated.any() else 0.0
    error_scales = fit_error_scales(residuals.norm(dim=-1), estimates.uncertainty + offset, is_validated & is_usable)
    return CrossValidation(
        residuals=residuals,
        is_validated=is_validated,
        is_inconsistent=is_inconsistent,
        is_swapped=is_swapped,
        is_usable=is_usable,
        uncertainty_offset=offset,
        error_scales=error_scales,
        shape_model=shape_model,
        gains=gains,
        biases=biases,
    )


def estimate_biases(residuals: Tensor, is_valid: Tensor) -> Tensor:
    """Return [landmark, 2] the systematic part of `residuals` [reference, landmark, 2]; 0 if none `is_valid`."""
    medians = residuals.masked_fill(~is_valid[..., None], torch.nan).nanquantile(0.5, 0)
    return BIAS_FRACTION * medians.nan_to_num()


def _regularize_held_out_shapes(labeled: Tensor, estimates: LandmarkEstimates, is_training: Tensor) -> Tensor:
    """Return [reference, landmark, 2]: each of `estimates`, regularized by a shape model of the other references."""
    shapes = []
    for index in range(len(labeled)):
        is_other = (torch.arange(len(labeled)) != index)[:, None]
        model = fit_shape_model(labeled, estimates.points, estimates.uncertainty, is_training & is_other)
        shapes.append(regularize_shapes(model, estimates.points[index, None], estimates.uncertainty[index, None]))
    return torch.cat(shapes)


def _replace_empty_columns(mask: Tensor, fallback: Tensor) -> Tensor:
    """Return `mask` [reference, landmark], with `fallback` for the landmarks that would have no reference."""
    return torch.where(mask.any(0), mask, fallback)


def _find_gross_outliers(references: LandmarkReferences) -> Tensor:
    """Return [reference, landmark]: whether a label, transferred to the exemplars, is far from the median label."""
    points = references.exemplar_points.mean(1).masked_fill(~references.is_labeled[..., None], torch.nan)
    return (points - points.nanmedian(0).values).norm(dim=-1) > GROSS_DISTANCE


def find_swapped_labels(predicted: Tensor, labeled: Tensor, is_valid: Tensor) -> Tensor:
    """Return [reference, i, j]: whether labels i and j are each much nearer to the other's prediction than to its own.

    `predicted` and `labeled` are [reference, landmark, 2], and `is_valid` is [reference, landmark].
    """
    distances = (labeled[:, :, None] - predicted[:, None]).norm(dim=-1)
    own_distances = distances.diagonal(dim1=1, dim2=2)[..., None]
    is_misplaced = (own_distances > SWAP_RATIO * distances) & is_valid[..., None]
    return is_misplaced & is_misplaced.mT


def fit_error_scales(distances: Tensor, uncertainty: Tensor, is_valid: Tensor) -> Tensor:
    """Return [landmark] the ratio of the summed `distances` to the summed `uncertainty`, both [reference, landmark].

    Each ratio is shrunk toward that of all landmarks, which is shrunk toward 1 and is 1 if nothing `is_valid`.
    """
    distance_sums = (distances * is_valid).sum(0)
    uncertainty_sums = (uncertainty * is_valid).sum(0)
    prior_weight = PRIOR_REFERENCE_COUNT * uncertainty.mean()
    pooled_scale = (distance_sums.sum() + prior_weight) / (uncertainty_sums.sum() + prior_weight)
    return (distance_sums + prior_weight * pooled_scale) / (uncertainty_sums + prior_weight)
