"""What each training image contributes to the model, at its best pose."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hcm_torch.detection.instance_segmentation import segment_instances
from hcm_torch.detection.parameters import ObjectModel
from hcm_torch.detection.scoring import score_proposals
from hcm_torch.detection.verification import VerificationCues
from hcm_torch.features.edgelets import STRIDE
from hcm_torch.features.foreground_classifier import SUBPATCH_COUNT
from hcm_torch.features.interface import ForegroundSamples, make_evidence_grid
from hcm_torch.learning.hypothesis import ObjectHypothesis
from hcm_torch.learning.training_set import SAMPLE_WEIGHT_EXPONENT, TrainingBatch
from hcm_torch.learning.tree_fitting import LearnedStructure
from hcm_torch.model.deformation import compute_flow
from hcm_torch.model.tree import Parses
from hcm_torch.ops.batch import TensorBatch, gather_batched
from hcm_torch.ops.filters import resize_maps
from hcm_torch.ops.transforms import get_size, make_grid, sample_maps
from hcm_torch.segmentation import color_model
from hcm_torch.segmentation.segmenter import Segmenter
from hcm_torch.segmentation.solver_pool import GraphCutSolver

CLASS_HISTOGRAM_SIGMA = 0.7  # bins


@dataclass(frozen=True)
class AlignedBatch(TensorBatch):
    """Training images, each at its best pose."""

    poses: Tensor  # [image, 2, 3]
    scores: Tensor  # [image] raw scores
    evidence: Tensor  # [image, channel, h, w]
    displacements: Tensor  # [image, 2, h, w] of each evidence cell of the model's frame under the parse
    masks: Tensor  # [image, 1, H, W] warped to the model's frame
    color_histograms: Tensor  # [image, 2, bin] of foreground and background
    foreground_samples: ForegroundSamples


@dataclass(frozen=True)
class ParsedBatch(AlignedBatch):
    """Training images that a model aligned."""

    parses: Parses
    cues: VerificationCues | None
    template_scores: Tensor  # [image]
    data_terms: Tensor  # [image] equation 3 of each parse
    template_margins: Tensor  # [image] of the best template score over the mean of the other poses'


@dataclass(frozen=True)
class IntermediateModel:
    """A model, with the leave-one-out variants that prevent a training image from confirming its own pose."""

    model: ObjectModel
    structure: LearnedStructure
    templates: Tensor  # [image, channel, h, w] each from the other images
    feature_templates: Tensor  # [image, dimension, h, w] likewise
    exemplar_indices: Tensor  # [image] of each image's own exemplar mask, or -1


def _make_foreground_samples(patch_features: Tensor, class_weights: Tensor) -> ForegroundSamples:
    height, width = get_size(patch_features)
    size = (SUBPATCH_COUNT * height, SUBPATCH_COUNT * width)
    return ForegroundSamples(patch_features, resize_maps(class_weights, size))


def align_rigidly(batch: TrainingBatch, hypothesis: ObjectHypothesis) -> AlignedBatch:
    """Return the images at the poses of `hypothesis`, with its shape prior as their mask and no colors."""
    images = batch.images
    frame = get_size(hypothesis.shape_prior)
    poses = hypothesis.poses[:, None]
    leaf_features = batch.features.extract_leaf_features(images, poses, frame)
    masks = hypothesis.shape_prior.expand(len(images), -1, -1, -1)
    patch_points = make_grid((frame[0] // 4, frame[1] // 4), batch.device, 4)
    patch_features = images.sample_maps(images.patch_features, poses, patch_points)
    points = make_grid(frame, batch.device)
    class_weights = batch.compute_patch_class_weights(masks, poses, points, leaf_features.crops.valid_mask)
    return AlignedBatch(
        poses=hypothesis.poses,
        scores=hypothesis.weights ** (1 / SAMPLE_WEIGHT_EXPONENT),
        evidence=leaf_features.evidence,
        displacements=torch.zeros_like(leaf_features.evidence[:, :2]),
        masks=masks,
        color_histograms=masks.new_zeros(len(images), 2, color_model.CLASS_BIN_COUNT),
        foreground_samples=_make_foreground_samples(patch_features, class_weights),
    )


def parse_batch(
    batch: TrainingBatch, intermediate: IntermediateModel, solver: GraphCutSolver, with_cues: bool = False
) -> ParsedBatch:
    """Apply `parse_images`, leaving each image's own contribution to the model out."""
    model = intermediate.model
    templates = model.template.cells
    excluded_exemplars = None
    if batch.rows.stop <= len(intermediate.exemplar_indices):
        templates = intermediate.templates[batch.rows]
        excluded_exemplars = intermediate.exemplar_indices[batch.rows]
        model = replace(model, foreground=model.foreground.replace_template(intermediate.feature_templates[batch.rows]))
    return parse_images(batch, model, templates, excluded_exemplars, solver, with_cues)


def parse_images(
    batch: TrainingBatch,
    model: ObjectModel,
    templates: Tensor,
    excluded_exemplars: Tensor | None,
    solver: GraphCutSolver,
    with_cues: bool,
) -> ParsedBatch:
    """Find, parse and segment the best instance in each image, with `templates` [image or 1, channel, h, w]."""
    images = batch.images
    frame = model.frame
    matches = batch.match_templates(templates)
    proposals = score_proposals(images, matches, model)
    scores, best = proposals.scores.max(1, keepdim=True)
    poses = gather_batched(proposals.poses, best)[:, 0]
    leaf_features = model.features.extract_leaf_features(images, poses[:, None], frame)
    segmenter = Segmenter(model.segmentation)
    instances = segment_instances(images, poses, model, segmenter, solver, excluded_exemplars, with_cues, leaf_features)

    config = model.segmentation.config
    masks = resize_maps(instances.masks, frame)
    evidence_flow = compute_flow(model.tree, instances.parses, frame, STRIDE, model.parser.flow_sigma)
    class_weights = color_model.compute_class_weights(masks, leaf_features.crops.valid_mask)
    bins = color_model.compute_class_bins(leaf_features.crops, config.color)
    counts = color_model.compute_smoothed_histograms(bins, class_weights, color_model.CLASS_BINS, CLASS_HISTOGRAM_SIGMA)
    return ParsedBatch(
        poses=poses,
        scores=scores[:, 0] + instances.mask_scores,
        evidence=leaf_features.evidence,
        displacements=(evidence_flow - make_evidence_grid(frame, batch.device)).permute(0, 3, 1, 2),
        masks=sample_maps(masks, compute_flow(model.tree, instances.parses, frame, 1, config.flow_sigma)),
        color_histograms=color_model.normalize_histograms(counts),
        foreground_samples=_make_foreground_samples(instances.patch_features, class_weights),
        parses=instances.parses,
        cues=instances.cues,
        template_margins=matches.scores[:, 0] - matches.scores[:, 1:].mean(1),
        data_terms=instances.energy[:, 0].sum(1),
        template_scores=gather_batched(matches.scores, best)[:, 0],
    )
