"""Landmark transfer: registration through the training exemplars, then a coarse-to-fine constrained local model."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.data.image_io import DecodedImage
from hcm_torch.detection.instance_segmentation import SegmentedInstances
from hcm_torch.detection.parameters import ModelParameters
from hcm_torch.features.image_batch import ImageBatch, ResizedImage
from hcm_torch.landmarks.descriptors import compute_descriptor_maps, compute_similarity_maps, sample_descriptors
from hcm_torch.landmarks.local_detectors import TEMPLATE_SIZE, LocalDetectors, compute_responses, train_local_detectors
from hcm_torch.landmarks.local_features import CELL_SIZES, InstanceCrops, compute_window_features
from hcm_torch.landmarks.registration import (
    RegistrationTemplates,
    clamp_self_match,
    compute_soft_argmax_offset,
    compute_warp_basis,
    invert_warps,
    normalize_affine_pose,
    register_templates,
    sample_similarity,
)
from hcm_torch.landmarks.shape_fitting import (
    DisplacementPrior,
    compute_nonaffine_residuals,
    fit_linear_maps,
    fit_shape,
    invert_2x2,
    sample_responses,
)
from hcm_torch.ops.batch import TensorBatch, TensorContainer
from hcm_torch.ops.transforms import make_grid

REGISTRATION_IMAGE_SIZE = 768  # side of the square images from which instance maps are computed
MEDIAN_ITERATIONS = 5
MEDIAN_SOFTNESS = 2.0  # model pixels within which votes are averaged
REFERENCE_FIT_WEIGHT = 1.0  # log-odds of an exemplar per unit of its fit to the references
INSTANCE_FIT_WEIGHT = 5.0  # the same, of its fit to the instance
MATCH_SPACING = 2.0  # model pixels between the positions at which a landmark's descriptor is compared
EXEMPLAR_DESCRIPTOR_WEIGHT = 0.75  # of the exemplars' mean in a pooled descriptor
REFERENCE_WEIGHT_SCALE = 5.0  # log-odds of a reference per unit of cosine similarity between instance maps
SEARCH_RADII = (9, 5, 5, 5, 6)  # cells at each level
INDEPENDENT_STDS = (0.2, 0.33, 1.0, 3.0, 6.0)  # prior displacement of a single landmark at each level, in cells
RESPONSE_WEIGHT = 14.0  # log-likelihood per unit of a local detector's response
RELIABLE_RESPONSE = 0.4  # mean peak response of an instance's landmarks, below which that weight falls quadratically
DESCRIPTOR_WEIGHT = 2.0  # log-likelihood per unit of descriptor similarity
UNCERTAINTY_SCALE = 2.2  # model pixels of error per cell of posterior standard deviation, at a response of 0
SHAPE_RESIDUAL_SCALE = 3.0  # model pixels from the mean shape, at which the expected squared error doubles
UNRELIABLE_ERROR = 5.0  # model pixels of further error where the responses have no weight
FUSION_UNCERTAINTY = 1.5  # model pixels, at which the finest estimate and the mean of all stages weigh the same
FUSION_SHARPNESS = 4.0  # log-odds of that mean per unit of log uncertainty
FUSION_SHRINKAGE = 0.15  # fraction of that mean's non-affine deviation that is removed


@dataclass(frozen=True)
class AlignedInstances(TensorBatch):
    """Instances in their affinely normalized frames, registered to the model's exemplars."""

    poses: Tensor  # [view, 2, 3] from that frame to image coordinates
    instance_maps: Tensor  # [view, channel, h, w]
    warps: Tensor  # [view, exemplar, basis, 2] from each exemplar to the instance
    fit: Tensor  # [view, exemplar]
    crops: InstanceCrops


@dataclass(frozen=True)
class LandmarkReferences(TensorBatch):
    """Labeled instances. A transfer path leads from a reference through one exemplar to a new instance."""

    is_labeled: Tensor  # [reference, landmark]
    points: Tensor  # [reference, landmark, 2] in the reference's normalized frame
    exemplar_points: Tensor  # [reference, exemplar, landmark, 2]
    fit: Tensor  # [reference, exemplar]
    descriptors: Tensor  # [reference, landmark, feature]
    pooled_descriptors: Tensor  # [reference, landmark, feature] averaged with the exemplars', for matching
    embeddings: Tensor  # [reference, dimension] the instance map as a unit vector


@dataclass(frozen=True)
class LandmarkModel(TensorContainer):
    """All that is learned from the references."""

    references: LandmarkReferences
    mean_shape: Tensor  # [landmark, 2] in the normalized frame
    detectors: LocalDetectors
    priors: DisplacementPrior  # with a leading dimension of levels


@dataclass(frozen=True)
class LandmarkEstimates(TensorBatch):
    """Transferred landmarks. Lengths are in model pixels."""

    points: Tensor  # [view, landmark, 2] in each instance's normalized frame
    similarity: Tensor  # [view, landmark] cosine of the descriptors of the instance and the references, in [0, 1]
    uncertainty: Tensor  # [view, landmark] the expected error before calibration by leave-one-out


def align_instances(
    images: Sequence[DecodedImage],
    instances: SegmentedInstances,
    exemplars: RegistrationTemplates,
    parameters: ModelParameters,
) -> AlignedInstances:
    """Normalize the pose of each of `instances` in its entry of `images`, and register `exemplars` to it."""
    resized = [ResizedImage.from_image(image, REGISTRATION_IMAGE_SIZE) for image in images]
    batch = ImageBatch.from_images(resized, parameters.device)
    poses, instance_maps = normalize_affine_pose(batch, instances, exemplars, parameters)
    descriptor_maps = compute_descriptor_maps(instance_maps, parameters.features.orientation_count)
    warps, fit = register_templates(exemplars, descriptor_maps, exemplars.anchors[None])
    return AlignedInstances(
        poses, instance_maps, warps, fit, InstanceCrops.from_images(images, poses, parameters.frame)
    )


def build_reference(
    instance: AlignedInstances, image_points: Tensor, is_labeled: Tensor, parameters: ModelParameters
) -> LandmarkReferences:
    """Transfer `image_points` [1, landmark, 2], where `is_labeled` [1, landmark], from `instance` to the exemplars."""
    orientation_count = parameters.features.orientation_count
    exemplar_descriptors = compute_descriptor_maps(parameters.landmark_exemplars, orientation_count)
    points = (image_points - instance.poses[:, None, :, 2]) @ invert_2x2(instance.poses[..., :2]).mT
    # Inverting the warp that a new instance would get cancels its bias, which a registration in reverse does not.
    exemplar_points = invert_warps(points, instance.warps[0], parameters.frame)
    descriptors = sample_descriptors(compute_descriptor_maps(instance.instance_maps, orientation_count), points)
    exemplar_mean = sample_descriptors(exemplar_descriptors, exemplar_points).mean(0)
    return LandmarkReferences(
        is_labeled=is_labeled,
        points=points,
        exemplar_points=exemplar_points[None],
        fit=clamp_self_match(instance.fit),
        descriptors=descriptors,
        pooled_descriptors=torch.lerp(descriptors, exemplar_mean, EXEMPLAR_DESCRIPTOR_WEIGHT),
        embeddings=_embed_instances(instance.instance_maps),
    )


def train_landmark_model(references: LandmarkReferences, crops: Sequence[InstanceCrops]) -> LandmarkModel:
    """Learn the mean shape and the local detectors from `references` and the crop of each."""
    weights = references.is_labeled.float()
    mean_shape = (references.points * weights[..., None]).sum(0) / weights.sum(0)[:, None]
    axes = fit_linear_maps(mean_shape, references.points, weights)
    # An unlabeled point has no weight as a template, but its window supplies negative patches.
    points = torch.where(references.is_labeled[..., None], references.points, mean_shape)
    priors = DisplacementPrior.cat([DisplacementPrior.from_shape(mean_shape, std)[None] for std in INDEPENDENT_STDS])
    return LandmarkModel(references, mean_shape, train_local_detectors(crops, points, axes), priors)


def transfer_landmarks(
    instances: AlignedInstances, model: LandmarkModel, is_usable: Tensor, parameters: ModelParameters
) -> LandmarkEstimates:
    """Locate the landmarks on `instances`, from the labels where `is_usable` [view or 1, reference, landmark]."""
    references = model.references
    log_weights = REFERENCE_WEIGHT_SCALE * _embed_instances(instances.instance_maps) @ references.embeddings.T
    weights = torch.where(is_usable, log_weights[..., None], -1e4).softmax(1)  # [view, reference, landmark]
    descriptor_maps = compute_descriptor_maps(instances.instance_maps, parameters.features.orientation_count)
    pooled_descriptors = torch.einsum("vrl,rlf->vlf", weights, references.pooled_descriptors)
    similarity_maps = compute_similarity_maps(pooled_descriptors, descriptor_maps)

    exemplar_points = torch.einsum("vrl,relc->velc", weights, references.exemplar_points)
    votes = exemplar_points + compute_warp_basis(exemplar_points, parameters.frame) @ instances.warps
    path_log_weights = REFERENCE_FIT_WEIGHT * weights.mean(2) @ references.fit + INSTANCE_FIT_WEIGHT * instances.fit
    registered = _compute_geometric_median(votes, path_log_weights.softmax(1))
    points = _match_locally(similarity_maps, registered)

    stage_points = [registered, points]
    reliabilities = []
    matches = []
    deviations = []
    for level, colors in enumerate(instances.crops.build_pyramid()):
        radius = SEARCH_RADII[level]
        axes = CELL_SIZES[level] * fit_linear_maps(model.mean_shape, points, torch.ones_like(points[..., 0]))
        windows = compute_window_features(colors, instances.crops, points, axes, TEMPLATE_SIZE + 2 * radius)
        responses = compute_responses(model.detectors[level], windows, weights)
        offsets = make_grid((2 * radius + 1, 2 * radius + 1), points.device) @ axes[:, None].mT
        similarity = sample_similarity(similarity_maps, points[:, :, None, None] + offsets[:, None])
        reliability = _compute_reliability(responses)
        log_likelihoods = RESPONSE_WEIGHT * reliability * responses + DESCRIPTOR_WEIGHT * similarity
        fit = fit_shape(log_likelihoods, model.priors[level])
        points = points + fit.displacements @ axes.mT
        stage_points.append(points)
        reliabilities.append(reliability[..., 0, 0])
        deviations.append(fit.variances.sqrt())
        matches.append(sample_responses(responses, fit.displacements[:, :, None, None])[..., 0, 0])
    residuals = compute_nonaffine_residuals(model.mean_shape, points, torch.ones_like(points[..., 0])).norm(dim=-1)
    uncertainty = _estimate_uncertainty(
        torch.stack(matches), torch.stack(reliabilities), torch.stack(deviations), residuals
    )
    points = fuse_stages(torch.stack(stage_points), uncertainty, model.mean_shape)
    descriptors = torch.einsum("vrl,rlf->vlf", weights, references.descriptors)
    cosines = F.cosine_similarity(sample_descriptors(descriptor_maps, points), descriptors, dim=2)
    return LandmarkEstimates(points, cosines.clamp(0, 1), uncertainty)


def fuse_stages(stage_points: Tensor, uncertainty: Tensor, mean_shape: Tensor) -> Tensor:
    """Combine the estimates `stage_points` [stage, view, landmark, 2], from coarse to fine, into [view, landmark, 2].

    A landmark with a low `uncertainty` [view, landmark] keeps its finest estimate. The estimates of any other follow
    noise, so it gets their mean, shrunk toward `mean_shape` [landmark, 2].
    """
    weights = torch.sigmoid(FUSION_SHARPNESS * (uncertainty / FUSION_UNCERTAINTY).log())[..., None]
    points = torch.lerp(stage_points[-1], stage_points.mean(0), weights)
    deviations = compute_nonaffine_residuals(mean_shape, points, torch.ones_like(uncertainty))
    return points - FUSION_SHRINKAGE * weights * deviations


def _compute_reliability(responses: Tensor) -> Tensor:
    """Return the weight [view, 1, 1, 1] in [0, 1] of each instance's `responses` [view, landmark, m, m].

    Weak peaks show that an instance does not resemble the references in detail, so its responses are mostly noise.
    """
    mean_peaks = responses.amax((2, 3), keepdim=True).mean(1, keepdim=True)
    return (mean_peaks / RELIABLE_RESPONSE).clamp(0, 1).square()


def _estimate_uncertainty(matches: Tensor, reliabilities: Tensor, deviations: Tensor, residuals: Tensor) -> Tensor:
    """Return a heuristic error [view, landmark] in model pixels.

    It falls with the responses `matches` [level, view, landmark] and with `reliabilities` [level, view, 1]. It grows
    with the posterior standard `deviations` [level, view, landmark], and with the distances `residuals`
    [view, landmark] from the mean shape.
    """
    spread = deviations.mean(0) * (1 + residuals / SHAPE_RESIDUAL_SCALE).sqrt()
    return UNCERTAINTY_SCALE * spread * torch.exp(-matches.mean(0)) + UNRELIABLE_ERROR * (1 - reliabilities.mean(0))


def _embed_instances(instance_maps: Tensor) -> Tensor:
    return F.normalize(instance_maps.flatten(1), dim=1)


def _match_locally(similarity_maps: Tensor, points: Tensor) -> Tensor:
    """Move `points` [view, landmark, 2] to the nearby soft argmax of `similarity_maps` [view, landmark, h, w]."""
    return points + compute_soft_argmax_offset(similarity_maps, points[:, :, None], MATCH_SPACING)[:, :, 0]


def _compute_geometric_median(votes: Tensor, weights: Tensor) -> Tensor:
    """Return [view, landmark, 2] by Weiszfeld's algorithm, for `votes` [view, path, landmark, 2]."""
    weights = step_weights = weights[..., None, None]
    for _ in range(MEDIAN_ITERATIONS):
        center = (votes * step_weights).sum(1, keepdim=True) / step_weights.sum(1, keepdim=True)
        step_weights = weights / ((votes - center).norm(dim=-1, keepdim=True) + MEDIAN_SOFTNESS)
    return center[:, 0]
