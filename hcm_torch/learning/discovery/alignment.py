"""Developing hypotheses into whole objects: co-segment, recenter the frame, and align the images again."""

from dataclasses import replace

from torch import Tensor

from hcm_torch.detection.template_matching import Proposals
from hcm_torch.features.objectness import compute_objectness_iou
from hcm_torch.learning.discovery.cosegmentation import CELL_GRID, CosegmentationBias, cosegment_images, crop_frames
from hcm_torch.learning.discovery.initialization import get_shape_prior_size
from hcm_torch.learning.discovery.ranking import (
    compute_feature_consistency,
    compute_hypothesis_scores,
    compute_rectangularity,
)
from hcm_torch.learning.frames import fit_frames, make_cell_centers, resample_shapes
from hcm_torch.learning.hypothesis import HypothesisBatch
from hcm_torch.learning.model_config import ModelConfig
from hcm_torch.learning.shapes import keep_main_components
from hcm_torch.learning.training_set import POSE_COUNT, TrainingBatch, compute_sample_weights
from hcm_torch.ops.batch import gather_batched, split_for_cache
from hcm_torch.ops.filters import downsample_2x
from hcm_torch.ops.statistics import compute_leave_one_out_mean, compute_weighted_mean
from hcm_torch.ops.transforms import compose_transforms, sample_maps
from hcm_torch.segmentation.color_model import compute_color_separation
from hcm_torch.segmentation.solver_pool import GraphCutSolver

POSE_COLOR_WEIGHT = 1.2  # of the color separation, in the choice among an image's poses


class HypothesisDeveloper:
    """Alternates between co-segmentation and alignment of the images of `batch`, for many hypotheses at once."""

    def __init__(self, batch: TrainingBatch, any_angle: bool, config: ModelConfig, solver: GraphCutSolver) -> None:
        self.batch = batch
        self.any_angle = any_angle
        self.config = config
        self.color = config.intermediate.segmentation.color
        self.solver = solver

    def develop_hypotheses(
        self, hypotheses: HypothesisBatch, bias: CosegmentationBias, iteration_count: int
    ) -> HypothesisBatch:
        """Return `hypotheses` after `iteration_count` iterations, with their scores."""
        pixel_count = len(self.batch.images) * CELL_GRID[0] * CELL_GRID[1]
        chunks = split_for_cache(len(hypotheses), pixel_count, self.batch.device)
        return HypothesisBatch.cat([self._develop_chunk(hypotheses[chunk], bias, iteration_count) for chunk in chunks])

    def _develop_chunk(
        self, hypotheses: HypothesisBatch, bias: CosegmentationBias, iteration_count: int
    ) -> HypothesisBatch:
        images = self.batch.images
        for _ in range(iteration_count):
            segmented = hypotheses
            masks, shapes = cosegment_images(self.batch, segmented, bias, self.color, self.solver)
            hypotheses, terms = self._align_images(self._recenter_frames(segmented, keep_main_components(shapes)))
        points = make_cell_centers(segmented.frames, CELL_GRID)
        terms["objectness_iou"] = compute_objectness_iou(
            images, segmented.get_views()[0], points, segmented.frames.prod(1), masks
        )
        terms["feature_consistency"] = compute_feature_consistency(images, hypotheses)
        means = {name: compute_weighted_mean(values, hypotheses.weights.T)[0] for name, values in terms.items()}
        means["rectangularity"] = compute_rectangularity(downsample_2x(hypotheses.shape_priors), self.any_angle)
        scores = compute_hypothesis_scores(means, hypotheses.objectness_weights)
        return replace(hypotheses, scores=scores, template_scores=means["template_score"])

    def _recenter_frames(self, hypotheses: HypothesisBatch, shapes: Tensor) -> HypothesisBatch:
        """Return `hypotheses` in frames around `shapes` [hypothesis, 1, h, w], which cover their current frames."""
        config = self.config.template
        frame_poses, frames = fit_frames(shapes, hypotheses.frames, config)
        return replace(
            hypotheses,
            poses=compose_transforms(hypotheses.poses, frame_poses[:, None]),
            shape_priors=resample_shapes(shapes, hypotheses.frames, get_shape_prior_size(config), frame_poses),
            frames=frames,
        )

    def _compute_color_separation(self, hypotheses: HypothesisBatch, proposals: Proposals) -> Tensor:
        """Return [image, hypothesis, pose] under the shape priors, at `proposals` of the same leading shape."""
        frames = hypotheses.frames.repeat_interleave(POSE_COUNT, 0)
        crops = crop_frames(self.batch.images, proposals.poses.flatten(1, 2), frames)
        shapes = sample_maps(hypotheses.shape_priors, make_cell_centers(hypotheses.frames, CELL_GRID))
        shapes = shapes[:, None].expand(*proposals.scores.shape, -1, -1, -1).flatten(0, 2)
        return compute_color_separation(crops, shapes, self.color).view_as(proposals.scores)

    def _align_images(self, hypotheses: HypothesisBatch) -> tuple[HypothesisBatch, dict[str, Tensor]]:
        """Search each image with the other images' template. Also returns score terms [image, hypothesis]."""
        batch = self.batch
        poses, weights = hypotheses.get_views()
        templates = batch.extract_templates(
            poses, hypotheses.shape_priors, hypotheses.frames, hypotheses.objectness_weights[:, None, None, None]
        )
        proposals = batch.match_templates(compute_leave_one_out_mean(templates, weights).flatten(0, 1))
        proposals = proposals.map(lambda values: values.unflatten(0, weights.shape))
        separation = self._compute_color_separation(hypotheses, proposals)
        scores = self.config.intermediate.scoring.template_weight * proposals.scores + POSE_COLOR_WEIGHT * separation
        scores, best = scores.max(2, keepdim=True)
        terms = {
            "template_score": gather_batched(proposals.scores, best)[..., 0],
            "color_separation": gather_batched(separation, best)[..., 0],
            "template_margin": proposals.scores[..., 0] - proposals.scores[..., 1:].mean(2),
        }
        poses = gather_batched(proposals.poses, best)[:, :, 0].transpose(0, 1)
        return replace(hypotheses, poses=poses, weights=compute_sample_weights(scores[..., 0].T)), terms
