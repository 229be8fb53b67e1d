"""Object hypotheses from the bottom-up process on unaligned images, as in the paper."""

import torch
import torch.nn.functional as F

from hcm_torch.config.settings import Settings
from hcm_torch.errors import NoObjectError
from hcm_torch.features.edgelets import STRIDE
from hcm_torch.learning.bottom_up.concepts import Concepts
from hcm_torch.learning.bottom_up.process import learn_vocabularies
from hcm_torch.learning.bottom_up.search_space import BestInstances, UnalignedSpace
from hcm_torch.learning.discovery.alignment import HypothesisDeveloper
from hcm_torch.learning.discovery.cosegmentation import TIGHT_BIAS, cosegment_images
from hcm_torch.learning.discovery.initialization import BORDER_WEIGHT
from hcm_torch.learning.frames import download_common_size, resample_shapes, round_frames
from hcm_torch.learning.hypothesis import HypothesisBatch, ObjectHypothesis
from hcm_torch.learning.model_config import ModelConfig
from hcm_torch.learning.shapes import make_ellipse_priors
from hcm_torch.learning.training_set import TrainingBatch, compute_sample_weights
from hcm_torch.ops.batch import select_top_k
from hcm_torch.segmentation.solver_pool import GraphCutSolver

MAX_IMAGES = 12
ROOT_LEVEL_COUNT = 2  # top levels whose concepts compete for the root


def propose_concept_roots(
    batch: TrainingBatch, settings: Settings, config: ModelConfig, solver: GraphCutSolver
) -> list[ObjectHypothesis]:
    """Return the best concepts of the top levels as hypotheses, each extended to a closed region, best first.

    Equation 8 does not rank them: it is highest for the long straight edges of fences and picture frames.
    """
    space = UnalignedSpace.from_images(batch.images[:MAX_IMAGES], batch.features, settings.search.mirror)
    levels = learn_vocabularies(space, torch.Generator().manual_seed(settings.seed), settings)
    count = settings.learn.hypothesis_count
    candidates = [
        (level.concepts[:count], level.best[:count])
        for level in levels[::-1][:ROOT_LEVEL_COUNT]
        if level.best is not None and len(level.concepts)
    ]
    if not candidates:
        raise NoObjectError("no shape recurs in the training images: they are blank, or have almost no edges")
    developer = HypothesisDeveloper(batch, settings.search.rotation > 45, config, solver)
    iteration_count = settings.learn.alignment_iterations
    initial = [_convert_concepts(batch, space, concepts, best, config, solver) for concepts, best in candidates]
    hypotheses = HypothesisBatch.cat(
        [developer.develop_hypotheses(level_hypotheses, TIGHT_BIAS, iteration_count) for level_hypotheses in initial]
    )
    return hypotheses[select_top_k(hypotheses.scores, len(hypotheses))].split_hypotheses()


def _convert_concepts(
    batch: TrainingBatch,
    space: UnalignedSpace,
    concepts: Concepts,
    best: BestInstances,
    config: ModelConfig,
    solver: GraphCutSolver,
) -> HypothesisBatch:
    """Return `concepts` at their `best` instances, with shape priors that are co-segmented around their leaves."""
    points = concepts.leaves[..., :2] * float(STRIDE)
    frames = round_frames(2 * points.abs().amax((1, 2)) + config.template.object_size)[:, None].expand(-1, 2)
    size = download_common_size(frames)
    # Images that the bottom-up process did not use have no pose yet, and get a weight of 0.
    unused_count = len(batch.images) - space.image_count
    poses = space.compute_poses(best)
    poses = torch.cat([poses, poses[:, :1].expand(-1, unused_count, -1, -1)], 1)
    weights = F.pad(compute_sample_weights(best.scores), (0, unused_count))
    ellipses = make_ellipse_priors(points, torch.ones_like(points[..., 0]), size)
    hypotheses = HypothesisBatch.from_shapes(poses, weights, ellipses, frames)
    _, shapes = cosegment_images(batch, hypotheses, TIGHT_BIAS, config.intermediate.segmentation.color, solver)
    return HypothesisBatch.from_shapes(poses, weights, resample_shapes(shapes, frames, size), frames, BORDER_WEIGHT)
