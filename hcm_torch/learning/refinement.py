"""Refinement: alternate between parsing the training images and fitting the model to them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hcm_torch.config.settings import Settings
from hcm_torch.detection.parameters import ObjectModel, PoseTemplate
from hcm_torch.features.edgelets import STRIDE
from hcm_torch.learning.bottom_up.process import summarize_vocabularies
from hcm_torch.learning.frames import download_common_size, fit_frames, resample_shapes
from hcm_torch.learning.gaussians import initialize_gaussians, update_gaussians
from hcm_torch.learning.hypothesis import ObjectHypothesis
from hcm_torch.learning.model_config import ModelConfig
from hcm_torch.learning.observations import AlignedBatch, IntermediateModel, ParsedBatch, align_rigidly, parse_batch
from hcm_torch.learning.shapes import compute_mirror_penalty, keep_main_components
from hcm_torch.learning.training_set import TrainingBatch, compute_sample_weights
from hcm_torch.learning.tree_fitting import MIN_SAMPLE_WEIGHT, AlignedEvidence, learn_structure
from hcm_torch.model.tree_builder import flatten_tree
from hcm_torch.ops.batch import select_top_k
from hcm_torch.ops.filters import blur_binomial, downsample_2x
from hcm_torch.ops.statistics import compute_leave_one_out_mean, compute_weighted_mean
from hcm_torch.ops.transfer import get_constant
from hcm_torch.ops.transforms import compose_transforms, get_size, make_grid, sample_maps, transform_points
from hcm_torch.results import Vocabulary
from hcm_torch.segmentation.color_model import compute_log_ratio
from hcm_torch.segmentation.segmenter import SegmentationModel
from hcm_torch.segmentation.solver_pool import GraphCutSolver

FULL_SET_ITERATIONS = 2  # the last iterations, which use all images and not only the primary batch
MISSING_SCORE_RATIO = 0.2  # of its expected score that a missing node keeps
MAX_EXEMPLAR_MASKS = 96
MAX_INTERMEDIATE_HORIZONTAL_WEIGHT = 0.1  # A higher weight preserves errors of the first alignment.
CLASS_UNIFORM_WEIGHT = 0.2  # of the uniform distribution in the class color histograms


@dataclass(frozen=True)
class RefinementResult:
    """A refined model, and the training images as it parses them."""

    model: ObjectModel
    parsed: ParsedBatch
    vocabularies: list[Vocabulary]  # from which the tree was built


def _warp_evidence(aligned: AlignedBatch, points: Tensor) -> Tensor:
    """Return the evidence [image, channel, h, w] at frame `points` [image, 2 h, 2 w, 2], deformed by each parse."""
    cells = (points[:, ::2, ::2] + points[:, 1::2, 1::2]) / 2
    cells = cells + sample_maps(aligned.displacements, cells, STRIDE, "border").permute(0, 2, 3, 1)
    return sample_maps(aligned.evidence, cells, STRIDE)


def fit_model(
    batches: Iterable[TrainingBatch],
    aligned: AlignedBatch,
    settings: Settings,
    config: ModelConfig,
    is_final: bool,
) -> IntermediateModel:
    """Fit a model to the `aligned` images of `batches`, in a frame that is centered on their mean mask."""
    learn = settings.learn
    stage = config.final if is_final else config.intermediate
    device = aligned.poses.device
    weights = compute_sample_weights(aligned.scores)
    mean_mask = keep_main_components(blur_binomial(compute_weighted_mean(aligned.masks, weights)))
    aligned_frames = get_constant((get_size(mean_mask)[::-1],), device)
    frame_pose, frames = fit_frames(mean_mask, aligned_frames, config.template)
    shape_prior = resample_shapes(mean_mask, aligned_frames, download_common_size(frames), frame_pose)
    points = transform_points(frame_pose, make_grid(get_size(shape_prior), device)).expand(len(weights), -1, -1, -1)

    poses = compose_transforms(aligned.poses, frame_pose)
    batch_templates = []
    batch_feature_templates = []
    for batch in batches:
        cells = batch.extract_templates(poses[batch.rows, None], shape_prior, frames, config.objectness_weight)
        batch_templates.append(cells[:, 0])
        batch_feature_templates.append(batch.extract_feature_templates(poses[batch.rows], shape_prior))
    templates = torch.cat(batch_templates)
    feature_templates = torch.cat(batch_feature_templates)
    features = batch.features

    masks = downsample_2x(sample_maps(aligned.masks, points))
    evidence = AlignedEvidence(
        _warp_evidence(aligned, points), masks, weights, downsample_2x(shape_prior)[0, 0], features.orientation_count
    )
    structure = learn_structure(evidence, stage.parser.foreground_weight, settings, is_final)
    tree = flatten_tree(structure.root, features.orientation_count, MISSING_SCORE_RATIO, device)

    exemplar_count = min(MAX_EXEMPLAR_MASKS, max(3, int((weights > MIN_SAMPLE_WEIGHT).sum())))
    exemplars = select_top_k(aligned.scores, exemplar_count)
    exemplar_indices = torch.full((len(weights),), -1, device=device)
    exemplar_indices.scatter_(0, exemplars, torch.arange(len(exemplars), device=device))
    class_histograms = compute_weighted_mean(aligned.color_histograms, weights)[0]
    segmentation = SegmentationModel(
        shape_prior=shape_prior,
        exemplar_masks=masks[exemplars],
        class_color_log_odds=compute_log_ratio(class_histograms, CLASS_UNIFORM_WEIGHT),
        config=stage.segmentation,
    )
    feature_template = compute_weighted_mean(feature_templates, weights)
    horizontal_weight = min(learn.horizontal_weight, math.inf if is_final else MAX_INTERMEDIATE_HORIZONTAL_WEIGHT)
    model = ObjectModel(
        features=features,
        foreground=features.fit_foreground_model(aligned.foreground_samples, weights, feature_template, is_final),
        template=PoseTemplate(compute_weighted_mean(templates, weights), batch.matcher.background, config.template),
        tree=initialize_gaussians(tree, structure.root, horizontal_weight * learn.itv),
        parser=stage.parser,
        segmentation=segmentation,
        scoring=stage.scoring,
        mirror_penalty=compute_mirror_penalty(shape_prior),
    )
    return IntermediateModel(
        model,
        structure,
        compute_leave_one_out_mean(templates, weights),
        compute_leave_one_out_mean(feature_templates, weights),
        exemplar_indices,
    )


def refine_model(
    primary_batch: TrainingBatch,
    all_batches: Iterable[TrainingBatch],
    hypothesis: ObjectHypothesis,
    settings: Settings,
    config: ModelConfig,
    solver: GraphCutSolver,
) -> RefinementResult:
    """Learn a model from the images as `hypothesis` aligns them, and again as each model's parses align them.

    The rows of `primary_batch` must be the first rows of `all_batches`, which is iterated several times.
    """
    learn = settings.learn
    segmentation = config.intermediate.segmentation
    segmentation = replace(segmentation, border_weight=min(hypothesis.border_weight, segmentation.border_weight))
    stage = replace(config.intermediate, segmentation=segmentation)
    objectness_weight = config.objectness_weight * hypothesis.objectness_weight
    config = replace(config, intermediate=stage, objectness_weight=objectness_weight)
    intermediate = fit_model(
        [primary_batch], align_rigidly(primary_batch, hypothesis), settings, config, is_final=False
    )
    for remaining in range(learn.refinement_iterations - 1, -1, -1):
        batches = all_batches if remaining < FULL_SET_ITERATIONS else [primary_batch]
        parsed = ParsedBatch.cat([parse_batch(batch, intermediate, solver) for batch in batches])
        intermediate = fit_model(batches, parsed, settings, config, is_final=not remaining)
    parsed = ParsedBatch.cat([parse_batch(batch, intermediate, solver, config.adapts_scoring) for batch in all_batches])
    weights = compute_sample_weights(parsed.scores)
    tree = update_gaussians(intermediate.model.tree, learn.horizontal_weight * learn.itv, parsed.parses, weights)
    vocabularies = summarize_vocabularies(intermediate.structure.levels)
    return RefinementResult(replace(intermediate.model, tree=tree), parsed, vocabularies)
