"""Proposing and selecting hypotheses of what the object is."""

from dataclasses import replace

import torch
from torch import Tensor

from hcm_torch.config.settings import Settings
from hcm_torch.learning.discovery.alignment import HypothesisDeveloper
from hcm_torch.learning.discovery.cosegmentation import TIGHT_BIAS, WIDE_BIAS
from hcm_torch.learning.discovery.initialization import initialize_from_objectness, initialize_from_templates
from hcm_torch.learning.discovery.ranking import compute_rectangularity
from hcm_torch.learning.discovery.seed_mining import mine_templates, sample_seeds
from hcm_torch.learning.hypothesis import HypothesisBatch, ObjectHypothesis
from hcm_torch.learning.leaves import MAX_EDGELET_LEAVES, select_leaves
from hcm_torch.learning.model_config import ModelConfig
from hcm_torch.learning.training_set import TrainingBatch
from hcm_torch.model.tree_builder import stack_leaves
from hcm_torch.ops.batch import select_top_k
from hcm_torch.ops.filters import dilate_maps, downsample_2x
from hcm_torch.ops.nms import suppress_non_maxima
from hcm_torch.ops.statistics import compute_weighted_mean
from hcm_torch.ops.transforms import (
    get_size,
    invert_similarity,
    make_grid,
    sample_maps,
    transform_points,
)
from hcm_torch.results import Root
from hcm_torch.segmentation.solver_pool import GraphCutSolver

SALIENT_LOG_PRIOR = 0.2  # added to the score of a hypothesis from objectness, times the objectness weight
HYPOTHESIS_NMS_IOU = 0.6
REGION_GRID = (48, 48)  # cells of an image in which hypotheses are compared
FINALIST_SCORE_MARGIN = 0.15
FINALIST_FIT_WEIGHT = 1.5  # of the training images' mean raw score under a finalist's refined model


def discover_objects(
    batch: TrainingBatch, settings: Settings, config: ModelConfig, solver: GraphCutSolver
) -> tuple[list[ObjectHypothesis], float]:
    """Return hypotheses, best first, and the best mined template's median score over the images.

    The hypotheses start from objectness and from mined templates, and are developed by co-segmentation and alignment.
    """
    learn = settings.learn
    any_angle = settings.search.rotation > 45
    developer = HypothesisDeveloper(batch, any_angle, config, solver)
    salient = initialize_from_objectness(batch, any_angle)
    wide = developer.develop_hypotheses(salient, WIDE_BIAS, learn.alignment_iterations)
    # A rectangular salient region is an inset picture, so objectness does not indicate the object's extent.
    rectangularity = float(compute_rectangularity(downsample_2x(wide.shape_priors), any_angle))
    objectness_weight = max(1 - rectangularity, 0)
    seeds = sample_seeds(batch.images.extent, learn.seed_count, torch.Generator().manual_seed(settings.seed))
    if objectness_weight < 0.5:  # Mining alone must then find the object.
        learn = replace(learn, hypothesis_count=2 * learn.hypothesis_count)
    templates = mine_templates(batch, seeds, settings.search, learn)
    initial = HypothesisBatch.cat([salient, initialize_from_templates(batch, templates, objectness_weight)])
    tight = developer.develop_hypotheses(initial, TIGHT_BIAS, learn.alignment_iterations)
    hypotheses = HypothesisBatch.cat([wide, tight])
    is_salient = torch.arange(len(hypotheses), device=batch.device) < len(wide) + len(salient)
    hypotheses = replace(hypotheses, scores=hypotheses.scores + SALIENT_LOG_PRIOR * objectness_weight * is_salient)
    hypotheses = hypotheses[select_top_k(hypotheses.scores, len(hypotheses))]
    if learn.exclusion:
        hypotheses = hypotheses[_find_distinct_hypotheses(hypotheses).nonzero()[:, 0]]
    recurrence_score = float(templates.scores.sort(1).values[:, (len(batch.images) - 1) // 2].max())
    return hypotheses.split_hypotheses(), recurrence_score


def _find_distinct_hypotheses(hypotheses: HypothesisBatch) -> Tensor:
    """Return [hypothesis]: whether each of the ranked `hypotheses` covers other image regions than the better ones."""
    centers = make_grid(REGION_GRID, hypotheses.poses.device, 1 / REGION_GRID[0]).flatten(0, 1) + 0.5
    points = transform_points(invert_similarity(hypotheses.poses), centers)
    regions = sample_maps(hypotheses.shape_priors, points).flatten(1)
    # The minimum and the maximum of two values are half of their sum, less and plus their absolute difference.
    differences = torch.cdist(regions, regions, p=1)
    sums = regions.sum(1) + regions.sum(1, keepdim=True)
    is_duplicate = sums - differences > HYPOTHESIS_NMS_IOU * (sums + differences)
    return suppress_non_maxima(is_duplicate, torch.ones_like(is_duplicate[0]))


def select_finalists(hypotheses: list[ObjectHypothesis], max_count: int) -> list[ObjectHypothesis]:
    """Return the first of the ranked `hypotheses` whose scores are too close to decide, or none if one is clear."""
    min_score = hypotheses[0].score - FINALIST_SCORE_MARGIN
    finalists = [hypothesis for hypothesis in hypotheses[:max_count] if hypothesis.score > min_score]
    return finalists if len(finalists) > 1 else []


def compute_final_scores(
    hypotheses: list[ObjectHypothesis], fits: dict[ObjectHypothesis, float]
) -> dict[ObjectHypothesis, float]:
    """Return scores, best first. A finalist is penalized by the deficit of its value in `fits` to the best one."""
    best_fit = max(fits.values(), default=0.0)
    scores = {
        hypothesis: hypothesis.score - FINALIST_FIT_WEIGHT * (best_fit - fits.get(hypothesis, best_fit))
        for hypothesis in hypotheses
    }
    return dict(sorted(scores.items(), key=lambda item: -item[1])) if fits else scores


def summarize_hypothesis(batch: TrainingBatch, hypothesis: ObjectHypothesis, score: float) -> Root:
    """Return the sketch and the shape prior by which a user chooses `learn.root`."""
    orientation_count = batch.features.orientation_count
    shape_prior = hypothesis.shape_prior
    height, width = get_size(shape_prior)
    features = batch.features.extract_leaf_features(batch.images, hypothesis.poses[:, None], (height, width))
    mean_evidence = compute_weighted_mean(features.evidence, hypothesis.weights)[0, :orientation_count]
    region = dilate_maps(downsample_2x(shape_prior), 2)[0, 0]
    leaves = select_leaves(mean_evidence, region, MAX_EDGELET_LEAVES // 2, orientation_count)
    sketch = stack_leaves(leaves, torch.device("cpu")) * torch.tensor([1, 1, 180 / orientation_count])
    return Root(score, (sketch + torch.tensor([width / 2, height / 2, 0])).numpy(), shape_prior[0, 0].cpu().numpy())
