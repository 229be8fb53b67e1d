"""Verification of a segmented instance: evidence that separates the object from other salient regions."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.detection.pose_prior import PosePrior
from hcm_torch.features.edgelets import STRIDE
from hcm_torch.features.image_batch import WarpedCrops
from hcm_torch.model.tree import Parses, Tree
from hcm_torch.ops.batch import TensorBatch, TensorContainer
from hcm_torch.ops.filters import blur_binomial, blur_gaussian, downsample_2x
from hcm_torch.ops.transfer import get_constant
from hcm_torch.ops.transforms import sample_maps
from hcm_torch.segmentation import color_model
from hcm_torch.segmentation.boundary import compute_boundary
from hcm_torch.segmentation.color_model import ColorConfig
from hcm_torch.segmentation.segmenter import SegmentationModel

CONTRAST_FLOOR = 0.1  # added to the local sum of the edgelet responses, by which they are divided
LOCAL_MEAN_WEIGHT = 0.7  # of the neighborhood's orientations, which discounts straight lines and texture
LOCAL_MEAN_SIGMA = 2.0  # cells of the descriptor
SURROUND_SIGMA = 1.5  # evidence cells around the mask that do not count as its surround
MAX_CLUTTER = 0.4  # edgelet response of an ordinary outdoor background
MAX_PERIMETER_DEVIATION = 0.4  # four times the typical standard deviation within a category
COLOR_HISTOGRAM_SIGMA = 0.7  # bins
MAX_COLOR_DEFICIT = 3.0  # in log-likelihood, so that an instance of a new color can still be detected
PART_LEVEL = 2
WEAK_PART_FRACTION = 1 / 3
# A checkpoint stores the weights in this order. Clutter and the last two compensate for the high raw score of any
# object with a uniform background, a high-contrast boundary and chroma.
TERM_WEIGHTS = {
    "edge_correlation": 2.3,
    "perimeter_deviation": -2.0,
    "weak_part_score": 0.9,
    "color_deficit": -0.21,
    "clutter": 2.5,
    "fitted_iou": 3.3,
    "foreground_iou": 2.2,
    "visible_fraction": 4.9,
    "class_color_contrast": 0.15,
    "objectness_contrast": 0.45,
    "edge_support": -1.3,
    "grayness": 0.85,
}


@dataclass(frozen=True)
class VerificationCues(TensorBatch):
    """What verification measures in each view. All but the last are compared with those of the training images."""

    edge_descriptors: Tensor  # [view, dimension] from `compute_edge_descriptors`
    perimeters: Tensor  # [view] from `compute_relative_perimeters`
    part_scores: Tensor  # [view, part] from `compute_part_scores`
    color_histograms: Tensor  # [view, bin] from `compute_color_histograms`
    clutter: Tensor  # [view] from `compute_clutter`
    mask_terms: Tensor  # [view, term] from `compute_mask_terms`

    @property
    def colorfulness(self) -> Tensor:
        return 1 - self.mask_terms[:, -1]


def compute_edge_descriptors(edgelets: Tensor, forward_flow: Tensor, shape_prior: Tensor) -> Tensor:
    """Return unit vectors [view, dimension] of the dominant orientations on and around the object.

    `edgelets` [view, orientation, h, w] are warped to the frame of `shape_prior` [1, 1, 2 h, 2 w] by `forward_flow`.
    """
    cells = downsample_2x(blur_binomial(sample_maps(edgelets, forward_flow, STRIDE)))
    cells = cells.div_(blur_binomial(cells.sum(1, keepdim=True)) + CONTRAST_FLOOR).add_(1e-3).sqrt_()
    cells = cells - cells.mean(1, keepdim=True)
    cells = cells - LOCAL_MEAN_WEIGHT * blur_gaussian(cells, LOCAL_MEAN_SIGMA)
    region = (6 * blur_binomial(downsample_2x(downsample_2x(shape_prior)))).clamp_max(1)
    return F.normalize((cells * region).flatten(1), dim=1)


def compute_relative_perimeters(masks: Tensor) -> Tensor:
    """Return [view] the log of the perimeter of `masks` [view, 1, h, w] over the square root of their area.

    Other objects can fill the shape prior, but rarely have as many thin parts as the object, or as few.
    """
    return compute_boundary(masks)[:, 0].sum((1, 2)).log1p() - masks.sum((1, 2, 3)).log1p() / 2


def compute_part_scores(tree: Tree, parses: Parses, data_terms: Tensor) -> Tensor:
    """Return [view, part] the negated sum of `data_terms` [view, node] over each part's leaves; NaN if not selected."""
    level = min(PART_LEVEL, tree.depth)
    parts = tree.get_node_slice(level)
    parents = tree.get_parent_indices()[:, 0]
    ancestors = parents[tree.get_node_slice(0)]
    for _ in range(level - 1):
        ancestors = parents[ancestors]
    membership = ancestors[:, None] == torch.arange(parts.start, parts.stop, device=ancestors.device)
    scores = -data_terms[:, tree.get_node_slice(0)] @ membership.float()
    return scores.masked_fill(~parses.selected[:, parts], torch.nan)


def compute_color_histograms(crops: WarpedCrops, masks: Tensor, config: ColorConfig) -> Tensor:
    """Return the distribution [view, bin] of the colors in the interior of `masks` [view, 1, h, w]."""
    weights = masks * (blur_binomial(masks) ** 4 + 1e-3)
    bins = color_model.compute_class_bins(crops, config)
    counts = color_model.compute_smoothed_histograms(bins, weights, color_model.CLASS_BINS, COLOR_HISTOGRAM_SIGMA)
    return color_model.normalize_histograms(counts)[:, 0]


def _compute_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum((1, 2, 3)) / weights.sum((1, 2, 3)).clamp_min(1)


def compute_clutter(edgelets: Tensor, masks: Tensor, valid_mask: Tensor) -> Tensor:
    """Return [view] the mean of the summed `edgelets` [view, orientation, h, w] around `masks`."""
    surround = (blur_gaussian(masks, SURROUND_SIGMA) < 0.1) * valid_mask
    return _compute_mean(edgelets.sum(1, keepdim=True), surround).clamp_max(MAX_CLUTTER)


def compute_mask_terms(
    masks: Tensor,
    crops: WarpedCrops,
    class_log_odds: Tensor,
    objectness: Tensor,
    segmentation: SegmentationModel,
    known_terms: dict[str, Tensor],
) -> Tensor:
    """Return [view, term] those of `TERM_WEIGHTS` that need no training images, including `known_terms` [view].

    The maps have the resolution of the edgelets.
    """
    background = (1 - masks) * crops.valid_mask
    terms = known_terms | {
        "visible_fraction": _compute_mean(crops.valid_mask, downsample_2x(segmentation.shape_prior)),
        "class_color_contrast": _compute_mean(class_log_odds, masks) - _compute_mean(class_log_odds, background),
        "objectness_contrast": _compute_mean(objectness, masks) - _compute_mean(objectness, background),
        "grayness": 1 - color_model.compute_colorfulness(crops, segmentation.config.color).flatten(),
    }
    return torch.stack([terms[name] for name in TERM_WEIGHTS if name in terms], 1)


@dataclass(frozen=True)
class Verifier(TensorContainer):
    """A term of the raw score, with the training images' mean cues."""

    edge_template: Tensor  # [dimension], or [view, dimension] to leave each view out: the unit mean descriptor
    perimeter: Tensor  # []
    part_scores: Tensor  # [part]
    color_costs: Tensor  # [bin] or [view, bin] the negated log-likelihood, less its mean in the training images
    max_clutter: Tensor  # [] above which more clutter is no evidence
    weights: tuple[float, ...]  # in the order of `TERM_WEIGHTS`
    offset: float
    pose_prior: PosePrior

    def compute_terms(self, cues: VerificationCues) -> Tensor:
        """Return [view, term] the terms that `TERM_WEIGHTS` names."""
        correlations = (cues.edge_descriptors * self.edge_template).sum(1)
        deviations = (cues.perimeters - self.perimeter).abs().clamp_max(MAX_PERIMETER_DEVIATION)
        ratios = (cues.part_scores / self.part_scores.clamp_min(1e-3)).nan_to_num(1.0).clamp(0, 1)
        weak_count = max(2, int(WEAK_PART_FRACTION * ratios.shape[1]))
        weak_part_scores = ratios.sort(1).values[:, :weak_count].mean(1)
        deficits = (cues.color_histograms * self.color_costs).sum(1).clamp(0, MAX_COLOR_DEFICIT) * cues.colorfulness
        terms = [correlations, deviations, weak_part_scores, deficits, cues.clutter.clamp_max(self.max_clutter)]
        return torch.cat([torch.stack(terms, 1), cues.mask_terms], 1)

    def compute_scores(self, cues: VerificationCues) -> Tensor:
        """Return the weighted sum [view] of the terms."""
        return self.compute_terms(cues) @ get_constant(self.weights, cues.perimeters.device) + self.offset
