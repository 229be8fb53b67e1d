"""Parsing and scoring of proposed poses."""

from dataclasses import replace

import torch
from torch import Tensor

from hcm_torch.detection.parameters import ObjectModel
from hcm_torch.detection.template_matching import Proposals
from hcm_torch.features.edgelets import STRIDE
from hcm_torch.features.image_batch import ImageBatch, WarpedCrops
from hcm_torch.features.interface import LeafFeatures
from hcm_torch.model.deformation import compute_flow, fit_similarity
from hcm_torch.model.leaf_evidence import LeafEvidence
from hcm_torch.ops.batch import concatenate_chunks, gather_batched, select_top_k
from hcm_torch.ops.filters import dilate_maps, downsample_2x
from hcm_torch.ops.transforms import (
    compose_transforms,
    get_size,
    is_mirrored,
    make_grid,
    sample_maps,
    transform_points,
)
from hcm_torch.parsing.backtracking import parse_evidence
from hcm_torch.parsing.max_sum import compute_score_maps
from hcm_torch.segmentation.color_model import compute_color_separation

NODE_PROPOSAL_COUNT = 40


def _parse_views(features: list[LeafFeatures], model: ObjectModel) -> tuple[Tensor, Tensor, Tensor]:
    """Return the scores [view], the deformed shape priors and the fitted similarities of chunks of `features`."""
    tree = model.tree
    weights = model.scoring
    maps = concatenate_chunks([chunk.evidence for chunk in features])
    evidence = LeafEvidence(maps, model.features.orientation_count)
    parses = parse_evidence(tree, evidence, model.parser.disable_articulation())
    backward_flow = compute_flow(tree, parses, model.frame, STRIDE, model.parser.flow_sigma, inverse=True)
    shape_priors = sample_maps(model.segmentation.shape_prior.expand(len(parses), -1, -1, -1), backward_flow)
    crops = WarpedCrops.cat([chunk.crops.map(downsample_2x) for chunk in features])
    separation = compute_color_separation(crops, shape_priors, model.segmentation.config.color)
    scores = weights.parse_weight * parses.score / tree.expected_score + weights.color_weight * separation
    return scores, shape_priors, fit_similarity(tree, parses)


def _parse_valid_poses(images: ImageBatch, proposals: Proposals, model: ObjectModel) -> tuple[Tensor, ...]:
    """Return `_parse_views` of `proposals`, with arbitrary finite values for those whose score is -inf.

    The CPU skips those proposals. A GPU would have to wait for their number.
    """
    poses = proposals.poses
    is_valid = proposals.scores.isfinite()
    if poses.is_cuda or not is_valid.any():
        return _parse_views([model.features.extract_leaf_features(images, poses, model.frame)], model)
    features = [
        model.features.extract_leaf_features(images[row : row + 1], poses[row, is_valid[row]][None], model.frame)
        for row in is_valid.any(1).nonzero()[:, 0].tolist()
    ]
    indices = (is_valid.flatten().cumsum(0) - 1).clamp_min(0)
    return tuple(values.index_select(0, indices) for values in _parse_views(features, model))


def score_proposals(images: ImageBatch, proposals: Proposals, model: ObjectModel) -> Proposals:
    """Parse `proposals` [image, k], and return them in the same order with poses fitted to the parses.

    The returned score adds the template score, the negated energy, the color separation under the deformed shape
    prior, and the features' own terms. Parts only translate here; `segment_instances` searches their angles and scales.
    """
    scores, shape_priors, similarities = _parse_valid_poses(images, proposals, model)
    scores = sum(model.foreground.compute_pose_scores(images, proposals.poses, model.frame, shape_priors), scores)
    scores = model.scoring.template_weight * proposals.scores + scores.view_as(proposals.scores)
    poses = compose_transforms(proposals.poses, similarities.view_as(proposals.poses))
    return Proposals(poses, scores - model.mirror_penalty * is_mirrored(poses))


def propose_nodes(image: ImageBatch, pose: Tensor, model: ObjectModel) -> Tensor:
    """Return [inner, proposal, 3]: x, y and score of the local maxima of each inner node's score map in one `image`.

    The maps have the scale and angle of `pose` [1, 2, 3]. A score is relative to the node's best; 0 marks a pruned one.
    """
    tree = model.tree
    radii = model.parser.list_max_displacements(tree.depth)
    config = replace(model.parser.disable_articulation(), max_displacements=(*radii[:-1], max(model.frame) // 4))
    frame = (model.frame[0] * 2, model.frame[1] * 2)
    leaf_features = model.features.extract_leaf_features(image, pose[:, None], frame)
    evidence = LeafEvidence(leaf_features.evidence, model.features.orientation_count)
    proposals = []
    for level, level_maps in enumerate(compute_score_maps(tree, evidence, config), 1):
        maps = level_maps.best[..., 0]
        scores = (maps * (maps == dilate_maps(maps, radii[1]))).flatten(1)
        best = select_top_k(scores, NODE_PROPOSAL_COUNT)
        displacements = make_grid(get_size(maps), pose.device, STRIDE).flatten(0, 1)[best]
        positions = transform_points(pose, tree.reference_state[tree.get_node_slice(level), None, :2] + displacements)
        relative_scores = gather_batched(scores, best) / scores.amax(1, keepdim=True).clamp_min(1e-6)
        keep = (relative_scores > 0.5) & ((positions > 0) & (positions < image.extent)).all(-1)
        proposals.append(torch.cat([positions, (relative_scores * keep)[..., None]], -1))
    return torch.cat(proposals)
