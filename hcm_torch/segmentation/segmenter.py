"""Segmentation (section 5): a graph cut that is initialized by the shape prior, deformed by a parse."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from hcm_torch.features.edgelets import STRIDE
from hcm_torch.features.image_batch import WarpedCrops
from hcm_torch.ops.batch import TensorBatch, TensorContainer
from hcm_torch.ops.filters import blur_binomial, downsample_2x, resize_maps
from hcm_torch.ops.transforms import Size, get_size, sample_maps
from hcm_torch.segmentation.color_model import AppearanceModel, ColorConfig, compute_class_log_odds
from hcm_torch.segmentation.cut_energy import (
    GraphCutWeights,
    compute_border_log_odds,
    compute_pairwise_costs,
    compute_shape_log_odds,
    mask_log_odds,
)
from hcm_torch.segmentation.mask_refinement import MatteConfig
from hcm_torch.segmentation.shape_prior import ExemplarConfig, ExemplarShapePrior
from hcm_torch.segmentation.solver_pool import GraphCutSolver


@dataclass(frozen=True)
class SegmentationConfig:
    """Constants of segmentation. A model stores the values that it was learned with."""

    color: ColorConfig = field(default_factory=ColorConfig)
    cut: GraphCutWeights = field(default_factory=GraphCutWeights)
    exemplars: ExemplarConfig = field(default_factory=ExemplarConfig)
    matte: MatteConfig = field(default_factory=MatteConfig)
    zoom: float = 1.5  # pixels of the cut per model pixel
    class_color_weight: float = 0.37  # of the log-odds of the training images' colors
    border_weight: float = 0.7  # of the log-odds from the geodesic distance to the frame's border
    shape_prior_blend: float = 0.6  # weight of the shape prior in the mask from which colors are re-estimated
    iteration_count: int = 0  # cuts from which colors are re-estimated, as in GrabCut; 0 uses a soft posterior once
    flow_sigma: float = 15.0  # of the deformation that warps the shape prior, in model pixels
    min_filled_prior: float = 1.0  # shape prior above which a hole in a detection's mask is filled; 1 fills none
    estimate_shape_weight: float = 0.15  # of the undeformed shape prior's log-odds, in `estimate_foreground`


@dataclass(frozen=True)
class SegmentationModel(TensorContainer):
    """The learned shape and colors of the object."""

    shape_prior: Tensor  # [1, 1, H, W] foreground probability in the model's frame
    exemplar_masks: Tensor  # [exemplar, 1, H / 2, W / 2] training masks in the model's frame
    class_color_log_odds: Tensor  # [bin] foreground log-odds of each color over all training images
    config: SegmentationConfig

    @property
    def cut_size(self) -> Size:
        """The height and width of the crops that are cut."""
        height, width = (4 * round(length * self.config.zoom / 4) for length in get_size(self.shape_prior))
        return height, width


@dataclass(frozen=True)
class Segmentations(TensorBatch):
    """Masks and the shape priors that produced them, each [view, 1, H, W]."""

    masks: Tensor
    mean_shapes: Tensor  # the mean shape, deformed by the parse
    fitted_shapes: Tensor  # the exemplar shape prior, fitted to the image


class Segmenter:
    """A `SegmentationModel` with its precomputed exemplar variants."""

    def __init__(self, model: SegmentationModel) -> None:
        self.model = model
        config = model.config.exemplars
        self.exemplar_prior = ExemplarShapePrior(model.exemplar_masks, config) if config.variant_count else None

    def segment_crops(
        self,
        crops: WarpedCrops,
        forward_flow: Tensor,
        backward_flow: Tensor,
        edge_vectors: Tensor,
        feature_log_odds: Tensor,
        solver: GraphCutSolver,
        excluded_exemplars: Tensor | None = None,
    ) -> Segmentations:
        """Segment `crops` of the model's frame, of size `model.cut_size`.

        The flows [view, h, w, 2] map evidence cells from the model to the crop and back. `edge_vectors` is
        [view, 2, h, w], and `feature_log_odds` [view, 1, H, W] holds the features' unary terms. Colors are estimated
        from the mean shape, and again from a soft posterior, which saves a cut, or from `iteration_count` cuts.
        """
        config = self.model.config
        exemplar_prior = self.exemplar_prior
        size = get_size(crops.color)
        mean_shape = downsample_2x(self.model.shape_prior).expand(len(crops), -1, -1, -1)
        appearance = AppearanceModel(crops, config.color)
        learned_log_odds = feature_log_odds
        if config.class_color_weight:
            class_log_odds = compute_class_log_odds(crops, self.model.class_color_log_odds, config.color)
            learned_log_odds = config.class_color_weight * class_log_odds + feature_log_odds
        if exemplar_prior:
            model_edges = sample_maps(edge_vectors, forward_flow, STRIDE)
            variant_log_prior = exemplar_prior.score_boundaries(model_edges, excluded_exemplars)

        def warp_to_crop(shape: Tensor) -> Tensor:
            return resize_maps(sample_maps(shape, backward_flow, STRIDE), size)

        def compute_posterior(foreground: Tensor) -> tuple[Tensor, Tensor]:
            log_odds = (appearance.compute_log_odds(foreground) + learned_log_odds) * crops.valid_mask
            shape = warped_mean
            if exemplar_prior:
                votes = resize_maps(torch.tanh(log_odds / config.exemplars.log_odds_saturation), exemplar_prior.size)
                fitted = exemplar_prior.fit(sample_maps(votes, forward_flow, STRIDE), variant_log_prior)
                shape = warp_to_crop(torch.lerp(fitted, mean_shape, config.exemplars.mean_weight))
            return log_odds + compute_shape_log_odds(shape, config.cut), shape

        warped_mean = warp_to_crop(mean_shape)
        if config.border_weight:
            coarse_log_odds = compute_border_log_odds(crops.map(downsample_2x), downsample_2x(warped_mean))
            learned_log_odds = learned_log_odds + config.border_weight * resize_maps(coarse_log_odds, size)
        pairwise_costs = compute_pairwise_costs(crops, config.cut)

        def solve_cut(log_odds: Tensor) -> Tensor:
            return solver(mask_log_odds(log_odds, crops.valid_mask), pairwise_costs, config.cut.min_component_ratio)

        log_odds, shape = compute_posterior(warped_mean)
        for _ in range(max(config.iteration_count, 1)):
            estimate = (
                blur_binomial(solve_cut(log_odds)) if config.iteration_count else blur_binomial(log_odds).sigmoid()
            )
            log_odds, shape = compute_posterior(torch.lerp(estimate, shape, config.shape_prior_blend))
        return Segmentations(solve_cut(log_odds), warped_mean, shape)
