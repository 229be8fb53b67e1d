"""Initial hypotheses, from objectness and from mined templates."""

import torch
from torch import Tensor

from hcm_torch.detection.template_matching import TemplateSearchConfig
from hcm_torch.features.image_batch import ImageBatch
from hcm_torch.learning.discovery.seed_mining import MinedTemplates
from hcm_torch.learning.frames import round_frames
from hcm_torch.learning.hypothesis import HypothesisBatch
from hcm_torch.learning.shapes import make_ellipse_priors
from hcm_torch.learning.training_set import TrainingBatch, compute_sample_weights
from hcm_torch.ops.transforms import Size, get_size, make_grid, make_similarity

BORDER_WEIGHT = 0.7  # of a hypothesis that starts from objectness
RADIUS_RATIO = 0.37  # root mean square radius of a typical shape, in object sizes
ELLIPSE_SCALE = 0.75  # of the initial shape prior, relative to the spread of a mined template's edge energy
MINED_FRAME_RATIO = 1.7  # of the initial frame's side to a mined template's


def get_shape_prior_size(config: TemplateSearchConfig) -> Size:
    """Return the size of `HypothesisBatch.shape_priors`, which contains any frame from `fit_frames`."""
    side = 8 * round(config.object_size / 4)
    return side, side


def initialize_from_templates(
    batch: TrainingBatch, templates: MinedTemplates, objectness_weight: float
) -> HypothesisBatch:
    """Create hypotheses whose shape priors are ellipses fitted to the edge energy of the mined `templates`."""
    side = templates.cells.shape[-1]
    cell_size = batch.features.pyramid.cell_size
    points = make_grid((side, side), batch.device, cell_size * ELLIPSE_SCALE).flatten(0, 1)
    edge_energy = templates.cells[:, : batch.features.orientation_count].relu().square().sum(1).flatten(1)
    return HypothesisBatch.from_shapes(
        templates.poses,
        compute_sample_weights(templates.scores),
        make_ellipse_priors(points, edge_energy, get_shape_prior_size(batch.matcher.config)),
        round_frames(points.new_full((len(templates), 2), side * cell_size * MINED_FRAME_RATIO)),
        objectness_weight=objectness_weight,
    )


def compute_salient_poses(images: ImageBatch, any_angle: bool, object_size: float) -> Tensor:
    """Return poses [image, 2, 3] that align `images` by the first and second moments of their objectness."""
    size = get_size(images.objectness)
    mass = images.objectness.flatten(1).square() + 1e-6
    mass = mass / mass.sum(1, keepdim=True)
    points = (make_grid(size, images.device, 1 / size[0]).flatten(0, 1) + 0.5) * images.extent[:, None]
    centers = (points * mass[..., None]).sum(1)
    x, y = (points - centers[:, None]).unbind(-1)
    scales = ((x * x + y * y) * mass).sum(1).sqrt() / (RADIUS_RATIO * object_size)
    angles = torch.atan2((2 * x * y * mass).sum(1), ((x * x - y * y) * mass).sum(1)) / 2 * any_angle
    return make_similarity(centers, angles, scales)


def initialize_from_objectness(batch: TrainingBatch, any_angle: bool) -> HypothesisBatch:
    """Create one hypothesis, whose shape prior is the mean objectness at `compute_salient_poses`."""
    images = batch.images
    poses = compute_salient_poses(images, any_angle, batch.matcher.config.object_size)
    size = get_shape_prior_size(batch.matcher.config)
    shapes = images.sample_maps(images.objectness, poses[:, None], make_grid(size, batch.device))
    frames = poses.new_full((1, 2), size[0])
    weights = poses.new_ones(1, len(poses))
    return HypothesisBatch.from_shapes(poses[None], weights, shapes.mean(0, keepdim=True), frames, BORDER_WEIGHT)
