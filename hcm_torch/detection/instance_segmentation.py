"""The exact parse and the mask of an instance at a given pose."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hcm_torch.detection import verification
from hcm_torch.detection.completion import complete_masks
from hcm_torch.detection.foreground_estimate import estimate_foreground
from hcm_torch.detection.parameters import ObjectModel
from hcm_torch.features.edgelets import STRIDE, compute_edge_vectors
from hcm_torch.features.image_batch import ImageBatch
from hcm_torch.features.interface import LeafFeatures, make_evidence_grid
from hcm_torch.model.deformation import compute_flow
from hcm_torch.model.energy import compute_energy
from hcm_torch.model.leaf_evidence import LeafEvidence
from hcm_torch.model.tree import Parses
from hcm_torch.ops.batch import TensorBatch, compute_soft_iou
from hcm_torch.ops.filters import downsample_2x, resize_maps, subsample_2x
from hcm_torch.ops.transfer import get_constant
from hcm_torch.ops.transforms import get_size
from hcm_torch.parsing.backtracking import parse_evidence
from hcm_torch.parsing.exact_energy import refine_parses
from hcm_torch.segmentation.boundary import compute_edge_support
from hcm_torch.segmentation.color_model import compute_class_log_odds, compute_color_separation
from hcm_torch.segmentation.mask_refinement import fit_local_color_models
from hcm_torch.segmentation.segmenter import Segmenter
from hcm_torch.segmentation.solver_pool import GraphCutSolver

TYPICAL_FOREGROUND_RESPONSE = 0.9  # of a boundary leaf on the object
HORIZONTAL_SCORE_WEIGHT = 0.3  # of the horizontal term in a detection's score; it varies much between true instances


@dataclass(frozen=True)
class SegmentedInstances(TensorBatch):
    """Parsed and segmented views. The maps cover the model's frame at `poses`."""

    poses: Tensor  # [view, 2, 3]
    parses: Parses
    energy: Tensor  # [view, 3, node]
    masks: Tensor  # [view, 1, H, W]
    output_scales: Tensor  # [view] of the window that the next two maps cover, over the frame
    output_masks: Tensor  # [view, 1, H, W] `masks`, completed if the model depends on objectness
    color_models: Tensor  # [view, 4, H / 2, W / 2] from `fit_local_color_models`
    cues: verification.VerificationCues | None
    mask_scores: Tensor  # [view] the terms of the raw score from the mask and from the exact energy
    patch_features: Tensor  # [view, dimension, h, w]; no channels without a backbone


def segment_instances(
    images: ImageBatch,
    poses: Tensor,
    model: ObjectModel,
    segmenter: Segmenter,
    solver: GraphCutSolver,
    excluded_exemplars: Tensor | None = None,
    with_cues: bool = False,
    leaf_features: LeafFeatures | None = None,
) -> SegmentedInstances:
    """Parse and segment each of `images` at its pose in `poses` [image, 2, 3].

    `excluded_exemplars` [image] holds the index of each training image's own exemplar mask, or -1. The cues of
    verification are computed only `with_cues`. `leaf_features` are those at `poses`, if they are already known.
    """
    tree = model.tree
    frame = model.frame
    config = model.segmentation.config
    leaf_features = leaf_features or model.features.extract_leaf_features(images, poses[:, None], frame)
    patch_features = model.foreground.extract_roi_features(
        model.features, images, poses, model.segmentation.shape_prior
    )
    feature_log_odds = model.foreground.compute_unary_terms(patch_features, model.segmentation.cut_size)
    evidence = LeafEvidence(leaf_features.evidence, model.features.orientation_count)
    coarse_crops = leaf_features.crops.map(downsample_2x)
    class_log_odds = compute_class_log_odds(coarse_crops, model.segmentation.class_color_log_odds, config.color)
    foreground = estimate_foreground(coarse_crops, feature_log_odds, class_log_odds, model.segmentation)
    if model.parser.foreground_weight:
        evidence = evidence.add_foreground(foreground, model.parser.foreground_weight)
    parses = refine_parses(tree, evidence, parse_evidence(tree, evidence, model.parser), model.parser)

    forward_flow = compute_flow(tree, parses, frame, STRIDE, config.flow_sigma)
    backward_flow = compute_flow(tree, parses, frame, STRIDE, config.flow_sigma, inverse=True)
    crops = images.crop_frame(poses, frame, model.segmentation.cut_size)
    edge_vectors = compute_edge_vectors(leaf_features.edgelets)
    segmentations = segmenter.segment_crops(
        crops, forward_flow, backward_flow, edge_vectors, feature_log_odds, solver, excluded_exemplars
    )

    masks = segmentations.masks
    coarse_masks = resize_maps(masks, get_size(edge_vectors))
    fitted_iou = compute_soft_iou(segmentations.fitted_shapes, masks)
    edge_support = compute_edge_support(coarse_masks, edge_vectors)
    score_terms = [
        compute_soft_iou(segmentations.mean_shapes, masks),
        fitted_iou,
        compute_color_separation(crops.map(subsample_2x), subsample_2x(masks), config.color),
        edge_support,
    ]
    mask_scores = torch.stack(score_terms, 1) @ get_constant(model.scoring.mask_weights, poses.device)
    boundary_weight = (tree.leaf_weights * tree.leaf_polarities.abs()).sum()
    expected_score = (
        tree.expected_score + TYPICAL_FOREGROUND_RESPONSE * model.parser.foreground_weight * boundary_weight
    )
    energy = compute_energy(tree, evidence, parses)
    data_term, horizontal_term, _ = energy.sum(2).unbind(1)
    relative_score = -(data_term + HORIZONTAL_SCORE_WEIGHT * horizontal_term) / expected_score - 1

    cues = None
    if with_cues:
        shape_prior = model.segmentation.shape_prior
        objectness = images.sample_maps(images.objectness, poses[:, None], make_evidence_grid(frame, poses.device))
        known_terms = {
            "fitted_iou": fitted_iou,
            "foreground_iou": compute_soft_iou(downsample_2x(shape_prior), foreground),
            "edge_support": edge_support,
        }
        cues = verification.VerificationCues(
            verification.compute_edge_descriptors(leaf_features.edgelets, forward_flow, shape_prior),
            verification.compute_relative_perimeters(coarse_masks),
            verification.compute_part_scores(tree, parses, energy[:, 0]),
            verification.compute_color_histograms(coarse_crops, coarse_masks, config.color),
            verification.compute_clutter(leaf_features.edgelets, coarse_masks, coarse_crops.valid_mask),
            verification.compute_mask_terms(
                coarse_masks, coarse_crops, class_log_odds, objectness, model.segmentation, known_terms
            ),
        )
    output_masks = masks
    output_scales = torch.ones_like(mask_scores)
    if model.scoring.objectness_weight:
        output_masks, output_scales, crops = complete_masks(images, poses, masks, model, solver)
    return SegmentedInstances(
        poses=poses,
        parses=parses,
        energy=energy,
        masks=masks,
        output_scales=output_scales,
        output_masks=output_masks,
        color_models=fit_local_color_models(crops, output_masks, config.matte.contrast),
        cues=cues,
        mask_scores=mask_scores + model.parser.energy_weight * relative_score,
        patch_features=patch_features,
    )
