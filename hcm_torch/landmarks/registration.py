"""Non-rigid registration of known instances to new ones, by smooth warps under which their descriptors agree."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.detection.instance_segmentation import SegmentedInstances
from hcm_torch.detection.parameters import ObjectModel
from hcm_torch.features.image_batch import ImageBatch
from hcm_torch.landmarks.descriptors import (
    CELL_SIZE,
    compute_descriptor_maps,
    compute_instance_maps,
    compute_similarity_maps,
    sample_descriptors,
    select_anchors,
)
from hcm_torch.model.deformation import warp_points
from hcm_torch.ops.batch import TensorBatch, gather_batched, select_top_k
from hcm_torch.ops.transforms import (
    Size,
    compose_transforms,
    get_angle,
    is_mirrored,
    make_frame_grid,
    make_grid,
    sample_maps,
)

RBF_GRID = (5, 5)  # radial basis functions of a warp
RBF_WIDTH = 18.0  # Lengths are in model pixels.
SHIFT_STD = 5.0
STRETCH_STD = 0.15
RBF_STD = 4.0
WARP_RIDGE = 0.1
LIKELIHOOD_WEIGHT = 60.0  # of the anchors' mean similarity, relative to the warp's log prior
AFFINE_SAMPLE_COUNT = 200
REFINED_WARP_COUNT = 4
WINDOW_SPACINGS = (4.0, 3.5, 3.0, 2.6, 2.3, 2.0)
MATCH_SHARPNESS = 10.0  # log-odds per unit of similarity
WINDOW_PENALTY = 0.25  # log-odds per squared step from a window's center
PATH_WEIGHT_SCALE = 3.0  # log-odds of a template per unit of its fit
PARSE_WEIGHT = 0.33  # of the parse's deformation in the initial warp
PARSE_FLOW_SIGMA = 14.0
SHEAR_FRACTION = 0.5  # of a small rotation that is interpreted as shear
MAX_SHEAR_DEGREES = 35.0
INVERSION_ITERATIONS = 10
INVERSION_STEP = 0.7


@dataclass(frozen=True)
class RegistrationTemplates(TensorBatch):
    """Instances as descriptors at anchor points."""

    anchors: Tensor  # [template, anchor, 2]
    descriptors: Tensor  # [template, anchor, feature]
    warp_basis: Tensor  # [template, anchor, basis]
    to_warp: Tensor  # [template, basis, anchor] ridge regression from anchor displacements to warp coefficients
    to_affine: Tensor  # [template, 3, anchor] least squares from anchor positions to an affine map

    @classmethod
    def from_instance_maps(cls, instance_maps: Tensor, model: ObjectModel) -> "RegistrationTemplates":
        anchors = select_anchors(instance_maps)
        descriptor_maps = compute_descriptor_maps(instance_maps, model.features.orientation_count)
        return cls.from_anchors(anchors, sample_descriptors(descriptor_maps, anchors), model.frame)

    @classmethod
    def from_anchors(cls, anchors: Tensor, descriptors: Tensor, frame: Size) -> "RegistrationTemplates":
        basis = compute_warp_basis(anchors, frame)
        to_affine = _compute_pseudoinverse(F.pad(anchors, (0, 1), value=1.0), 1e-6)
        return cls(anchors, descriptors, basis, _compute_pseudoinverse(basis, WARP_RIDGE), to_affine)


def _compute_pseudoinverse(design: Tensor, ridge: float) -> Tensor:
    system = (design.mT @ design).cpu() + ridge * design.shape[1] * torch.eye(design.shape[2])
    return torch.linalg.inv(system).to(design.device) @ design.mT


def compute_warp_basis(points: Tensor, frame: Size) -> Tensor:
    """Return [..., basis]: the displacement of `points` [..., 2] per standard deviation of each warp coefficient."""
    centers = make_frame_grid(frame, RBF_GRID, points.device).flatten(0, 1)
    rbf_basis = torch.exp(-(points[..., None, :] - centers).square().sum(-1) / (2 * RBF_WIDTH**2))
    return torch.cat([torch.full_like(points[..., :1], SHIFT_STD), points * STRETCH_STD, rbf_basis * RBF_STD], -1)


def invert_warps(points: Tensor, warps: Tensor, frame: Size) -> Tensor:
    """Return the points [..., point, 2] that `warps` [..., basis, 2] map to `points`, by fixed-point iteration."""
    sources = points
    for _ in range(INVERSION_ITERATIONS):
        sources = sources + INVERSION_STEP * (points - sources - compute_warp_basis(sources, frame) @ warps)
    return sources


def sample_similarity(similarity: Tensor, points: Tensor) -> Tensor:
    """Return [..., point, k, n]: `similarity` [..., point, h, w] at `points` [..., point, k, n, 2]."""
    samples = sample_maps(similarity.flatten(0, -3)[:, None], points.flatten(0, -4), CELL_SIZE, "border")
    return samples.view(points.shape[:-1])


def compute_soft_argmax_offset(similarity: Tensor, positions: Tensor, grid_spacing: float) -> Tensor:
    """Return offsets [..., point, k, 2] from `positions` to the soft argmax of `similarity` [..., point, h, w].

    The search window is a 5 x 5 grid centered on each position, with a step of `grid_spacing` model pixels.
    """
    window = make_grid((5, 5), positions.device).flatten(0, 1)
    values = sample_similarity(similarity, positions[..., None, :] + window * grid_spacing)
    return (values * MATCH_SHARPNESS - window.square().sum(-1) * WINDOW_PENALTY).softmax(-1) @ window * grid_spacing


def estimate_warps(templates: RegistrationTemplates, similarity: Tensor, initial: Tensor) -> tuple[Tensor, Tensor]:
    """Return the posterior mean warps [view, template, basis, 2] and their mean similarity [view, template].

    `initial` [view or 1, template, anchor, 2] holds the anchors' positions under the zero warp. Affine warps are
    sampled from the prior, and the best are refined by soft matching in a shrinking window.
    """

    def multiply_columns(matrix: Tensor, columns: Tensor) -> Tensor:
        return (matrix @ columns.flatten(-2)).unflatten(-1, (-1, 2))

    def score_warps(warps: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean similarity and the log posterior [view, template, k] of `warps` [..., basis, k, 2]."""
        points = initial[..., None, :] + multiply_columns(templates.warp_basis, warps)
        points = points.expand(len(similarity), -1, -1, -1, -1)
        fit = sample_similarity(similarity, points[..., None, :]).mean((2, 4))
        return fit, LIKELIHOOD_WEIGHT * fit - warps.square().sum((-3, -1)) / 2

    affine = torch.randn(AFFINE_SAMPLE_COUNT, 3, 2, generator=torch.Generator().manual_seed(0)).to(initial.device)
    samples = F.pad(affine, (0, 0, 0, RBF_GRID[0] * RBF_GRID[1]))
    warps = samples[select_top_k(score_warps(samples.transpose(0, 1))[1], REFINED_WARP_COUNT)].transpose(2, 3)
    for spacing in WINDOW_SPACINGS:
        displacements = multiply_columns(templates.warp_basis, warps)
        offsets = compute_soft_argmax_offset(similarity, initial[..., None, :] + displacements, spacing)
        warps = multiply_columns(templates.to_warp, displacements + offsets)
    fit, log_posterior = score_warps(warps)
    weights = log_posterior.softmax(2)
    return (warps * weights[:, :, None, :, None]).sum(3), (fit * weights).sum(2)


def register_templates(
    templates: RegistrationTemplates, descriptor_maps: Tensor, initial: Tensor
) -> tuple[Tensor, Tensor]:
    """Apply `estimate_warps` to every pair of a template and one of `descriptor_maps` [view, feature, h, w]."""
    similarity = compute_similarity_maps(templates.descriptors.flatten(0, 1), descriptor_maps)
    return estimate_warps(templates, similarity.unflatten(1, templates.anchors.shape[:2]), initial)


def clamp_self_match(fit: Tensor) -> Tensor:
    """Clamp `fit` [..., template] to its second largest value, because the best template may be the instance itself."""
    return torch.minimum(fit, gather_batched(fit, select_top_k(fit, 2)[..., -1:]))


def _compute_uncorrected_maps(images: ImageBatch, instances: SegmentedInstances, model: ObjectModel) -> Tensor:
    identity = torch.eye(2, 3, device=images.device).expand_as(instances.poses)
    return compute_instance_maps(images, instances, identity, model)


def normalize_affine_pose(
    images: ImageBatch, instances: SegmentedInstances, exemplars: RegistrationTemplates, model: ObjectModel
) -> tuple[Tensor, Tensor]:
    """Return affine poses [view, 2, 3] that give `instances` the `exemplars`' proportions, and their maps there."""
    anchors = exemplars.anchors.flatten(0, 1)[None]
    initial = torch.lerp(anchors, warp_points(model.tree, instances.parses, anchors, PARSE_FLOW_SIGMA), PARSE_WEIGHT)
    initial = initial.unflatten(1, exemplars.anchors.shape[:2])
    instance_maps = _compute_uncorrected_maps(images, instances, model)
    descriptor_maps = compute_descriptor_maps(instance_maps, model.features.orientation_count)
    warps, fit = register_templates(exemplars, descriptor_maps, initial)
    affine = (exemplars.to_affine @ (initial + exemplars.warp_basis @ warps)).mT
    corrections = (affine * (PATH_WEIGHT_SCALE * clamp_self_match(fit)).softmax(1)[..., None, None]).sum(1)
    # A rotation in depth tilts an object's horizontal lines but not its vertical ones, which is a shear.
    poses = compose_transforms(instances.poses, corrections)
    degrees = get_angle(poses).rad2deg() * torch.where(is_mirrored(poses), -1, 1)
    shear = SHEAR_FRACTION * degrees.deg2rad().tan() * (degrees.abs() < MAX_SHEAR_DEGREES)
    corrections[..., 1] += corrections[..., 0] * shear[:, None]
    poses = compose_transforms(instances.poses, corrections)
    return poses, compute_instance_maps(images, instances, corrections, model)


def build_landmark_exemplars(images: ImageBatch, instances: SegmentedInstances, model: ObjectModel) -> Tensor:
    """Return the maps [instance, channel, h, w] of training `instances`, each normalized against all of them."""
    templates = RegistrationTemplates.from_instance_maps(_compute_uncorrected_maps(images, instances, model), model)
    return normalize_affine_pose(images, instances, templates, model)[1]
