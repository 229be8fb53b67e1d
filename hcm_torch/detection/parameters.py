"""The learned parameters of a model, and the constants that it was learned with."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hcm_torch.detection.template_matching import TemplateSearchConfig
from hcm_torch.detection.verification import Verifier
from hcm_torch.features.interface import FeatureExtractor, ForegroundModel
from hcm_torch.features.whitening import BackgroundStatistics
from hcm_torch.model.tree import Tree
from hcm_torch.ops.batch import TensorContainer
from hcm_torch.ops.transforms import Size, get_size
from hcm_torch.parsing.config import ParserConfig
from hcm_torch.segmentation.segmenter import SegmentationModel


@dataclass(frozen=True)
class ScoringConfig:
    """Weights of the terms of a detection's raw score, and the margins by which detections compete."""

    template_weight: float = 0.1
    parse_weight: float = 0.35  # of the negated energy over its expected value
    color_weight: float = 0.75  # of the color separation under the deformed shape prior
    # Of the mask's IoU with the mean shape and with the fitted shape, its color separation, and its edge support.
    mask_weights: tuple[float, ...] = (0.4, 0.2, 0.1, 0.05)
    max_mask_score: float = 0.6  # A pose that is further below the threshold is not segmented.
    poses_per_round: int = 8  # parsed together in each image
    alternative_pose_count: int = 0  # further poses of one instance that are segmented
    alternative_pose_margin: float = 0.1  # if their scores are this close to the best
    nms_overlap: float = 0.4  # fraction of one instance under another, above which they are duplicates
    overlap_penalty: float = 0.35  # of an instance that shares its boundary with a better one
    overlap_saturation: float = 0.15  # overlap at which that penalty is reached
    objectness_weight: float = 0.0  # from 0 to 1, in the choice of a pose and the completion of its mask


@dataclass(frozen=True)
class PoseTemplate(TensorContainer):
    """The rigid template that proposes poses."""

    cells: Tensor  # [1, channel, h, w] the object's mean cells, with the background's mean subtracted
    background: BackgroundStatistics
    config: TemplateSearchConfig


@dataclass(frozen=True)
class ObjectModel(TensorContainer):
    """All that proposes, parses, scores and segments instances of an object."""

    features: FeatureExtractor
    foreground: ForegroundModel
    template: PoseTemplate
    tree: Tree
    parser: ParserConfig
    segmentation: SegmentationModel
    scoring: ScoringConfig
    mirror_penalty: float  # raw score by which a mirror image must win; positive for a nearly symmetric shape

    @property
    def frame(self) -> Size:
        return get_size(self.segmentation.shape_prior)

    @property
    def device(self) -> torch.device:
        return self.segmentation.shape_prior.device


@dataclass(frozen=True)
class Calibration:
    """The logistic map from raw scores to scores in [0, 1]."""

    score_threshold: float  # the raw score that maps to 0.5
    score_scale: float  # raw score per unit of log-odds
    min_template_score: float  # above which a pose is parsed, however many better poses there are
    mirror_log_prior: float  # in raw score, against facing the other way than most training images
    first_instance_log_prior: float = 0.0  # in raw score, for the best instance of an image


@dataclass(frozen=True)
class ModelParameters(ObjectModel):
    """A calibrated `ObjectModel`, with the training instances through which landmarks are transferred."""

    calibration: Calibration
    landmark_exemplars: Tensor  # [exemplar, channel, H / 4, W / 4]
    verifier: Verifier | None = None

    @property
    def components(self) -> tuple["ModelParameters", ...]:
        """These parameters as the only component of a model; `MixtureParameters` has several."""
        return (self,)
