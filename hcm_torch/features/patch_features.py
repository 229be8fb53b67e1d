"""The feature interface for a backbone: codeword channels for the leaves, pose scores and unary terms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.config.settings import EvidenceSettings
from hcm_torch.errors import HcmError
from hcm_torch.features.backbones.registry import Backbone, load_backbone
from hcm_torch.features.foreground_classifier import (
    SUBPATCH_COUNT,
    fit_lda,
    fit_subpatch_regressor,
    predict_subpatch_scores,
    score_foreground,
)
from hcm_torch.features.image_batch import ImageBatch, ResizedImage
from hcm_torch.features.interface import (
    FeatureExtractor,
    ForegroundModel,
    ForegroundSamples,
    LeafFeatures,
    make_evidence_grid,
)
from hcm_torch.features.patch_codebook import PatchCodebook, extract_tokens
from hcm_torch.ops.batch import compute_soft_iou, select_top_k
from hcm_torch.ops.filters import blur_gaussian, resize_maps
from hcm_torch.ops.transforms import Size, get_size, make_frame_grid

COSEGMENTATION_UNARY_WEIGHT = 3.0
REFINEMENT_UNARY_WEIGHT = 2.0
COSEGMENTATION_RIDGE = 1.0
REFINEMENT_RIDGE = 0.3
FINAL_RIDGE = 0.05
SUBPATCH_RIDGE = 1e-4
FINAL_DECISION_LEVEL = -0.15  # The training masks lack thin parts, which biases the classifier to the background.


@dataclass(frozen=True)
class PatchConfig:
    """Constants of the patch features. A model stores the values that it was learned with."""

    image_grid_size: int = 16  # patches along each side of a whole image
    roi_grid_size: int = 30  # geometric mean of the patch counts along the sides of the model's frame
    roi_fraction: float = 0.52  # of those patches that the backbone processes
    codeword_weight: float = 0.7  # of a codeword channel relative to an edgelet channel, in the template
    leaf_weight: float = 0.7  # a further factor in the leaf evidence


@dataclass(frozen=True)
class PatchForegroundModel(ForegroundModel):
    """A template and a foreground classifier in a backbone's patch features."""

    template: Tensor  # [1 or image, dimension, h, w] mean features, weighted by the shape prior
    classifier_weights: Tensor  # [dimension + 1]
    subpatch_regressor: Tensor | None  # [9, dimension + 10]; None predicts at the resolution of the patches
    unary_weight: float = 3.5  # log-odds of a patch at the foreground's mean
    decision_level: float = 0.0  # classifier output whose log-odds are 0
    overlap_weight: float = 1.0  # in the pose score, of the IoU of the classified foreground and the shape prior
    similarity_weight: float = 2.0  # in the pose score, of the correlation with `template`

    def replace_template(self, template: Tensor) -> "PatchForegroundModel":
        return replace(self, template=template)

    def compute_pose_scores(self, images: ImageBatch, poses: Tensor, frame: Size, shape_priors: Tensor) -> list[Tensor]:
        image_scores = score_foreground(images.patch_features, self.classifier_weights)
        scores = images.sample_maps(image_scores, poses, make_evidence_grid(frame, poses.device))
        overlap = compute_soft_iou(shape_priors, (scores + 0.5).clamp(0, 1))
        points = make_frame_grid(frame, get_size(self.template), poses.device)
        features = images.sample_maps(images.patch_features, poses, points)
        similarity = features.reshape(*poses.shape[:2], -1) @ self.template.flatten(1)[..., None]
        return [self.overlap_weight * overlap, self.similarity_weight * similarity.flatten()]

    def extract_roi_features(
        self, extractor: FeatureExtractor, images: ImageBatch, poses: Tensor, shape_prior: Tensor
    ) -> Tensor:
        """Run the backbone on the patches near the probable foreground, and interpolate the image's elsewhere."""
        assert isinstance(extractor, PatchFeatureExtractor)
        backbone = extractor.backbone
        config = extractor.config
        frame = get_size(shape_prior)
        aspect = math.sqrt(frame[0] / frame[1])
        grid_size = (round(config.roi_grid_size * aspect), round(config.roi_grid_size / aspect))
        points = make_frame_grid(frame, grid_size, poses.device)
        interpolated = images.sample_maps(images.patch_features, poses[:, None], points)
        crops = images.crop_frame(poses, frame, (grid_size[0] * backbone.patch, grid_size[1] * backbone.patch))
        classified = (score_foreground(interpolated, self.classifier_weights) + 0.5).clamp(0, 1)
        priority = blur_gaussian(classified + resize_maps(shape_prior, grid_size), 1.5)
        priority = priority * resize_maps(crops.valid_mask, grid_size)
        patch_indices = select_top_k(priority.flatten(1), round(config.roi_fraction * grid_size[0] * grid_size[1]))
        is_selected = torch.zeros_like(priority.flatten(1)).scatter_(1, patch_indices, 1.0).view_as(priority)
        tokens = extract_tokens(backbone, crops.color, grid_size, patch_indices)
        return torch.lerp(interpolated, extractor.codebook.project_tokens(tokens), is_selected)

    def compute_unary_terms(self, roi_features: Tensor, size: Size) -> Tensor:
        if self.subpatch_regressor is None:
            scores = score_foreground(roi_features, self.classifier_weights)
        else:
            scores = predict_subpatch_scores(roi_features, self.classifier_weights, self.subpatch_regressor)
        scores = F.interpolate(scores, size=size, mode="bicubic")
        return self.unary_weight * (scores - self.decision_level).clamp(-1, 1)


def _extract_image_tokens(backbone: Backbone, images: ImageBatch, config: PatchConfig) -> Tensor:
    return extract_tokens(backbone, images.color[:, :, : images.side], (config.image_grid_size, config.image_grid_size))


@dataclass(frozen=True)
class PatchFeatureExtractor(FeatureExtractor):
    """Edgelets, and the similarity of a backbone's patches to each codeword."""

    source: EvidenceSettings
    fingerprint: str  # of the backbone's weights
    config: PatchConfig
    codebook: PatchCodebook

    @classmethod
    def fit(
        cls, base: FeatureExtractor, images: ImageBatch, source: EvidenceSettings, generator: torch.Generator
    ) -> "PatchFeatureExtractor":
        """Extend `base` with the backbone that `source` names, and fit the codebook to `images`."""
        backbone = load_backbone(source, images.device)
        config = PatchConfig()
        codebook = PatchCodebook.fit(backbone, _extract_image_tokens(backbone, images, config), generator)
        source = replace(source, revision=backbone.revision)
        return cls(base.edgelets, base.pyramid, base.use_objectness, source, backbone.fingerprint, config, codebook)

    @property
    def backbone(self) -> Backbone:
        return load_backbone(self.source, self.codebook.mean.device)

    @property
    def peak_score_ratio(self) -> float:
        """A small instance covers few patches, and so scores low; the background's peaks are lower still."""
        return 0.55

    def replace_source(self, source: EvidenceSettings) -> "PatchFeatureExtractor":
        return replace(self, source=source)

    def get_source(self) -> EvidenceSettings:
        return self.source

    def verify_weights(self) -> None:
        if self.backbone.fingerprint != self.fingerprint:
            raise HcmError(
                f"evidence.backbone={self.source.backbone} has different weights from those that this model was "
                "learned with; set evidence.backbone to a directory that contains the original weights"
            )

    def prepare_images(self, images: Sequence[ResizedImage], device: torch.device) -> ImageBatch:
        batch = super().prepare_images(images, device)
        features = self.codebook.project_tokens(_extract_image_tokens(self.backbone, batch, self.config))
        similarities = (self.codebook.codewords @ features.flatten(2)).unflatten(2, features.shape[2:])
        return replace(batch, patch_features=features, codeword_scores=similarities * self.config.codeword_weight)

    def extract_leaf_features(self, images: ImageBatch, poses: Tensor, frame: Size) -> LeafFeatures:
        features = super().extract_leaf_features(images, poses, frame)
        scores = images.sample_maps(images.codeword_scores, poses, make_evidence_grid(frame, poses.device))
        return replace(features, evidence=torch.cat([features.evidence, scores * self.config.leaf_weight], 1))

    def compute_cosegmentation_terms(
        self, patch_features: Tensor, class_weights: Tensor, decision_level: float, size: Size
    ) -> Tensor:
        scores = score_foreground(patch_features, fit_lda(patch_features, class_weights, COSEGMENTATION_RIDGE))
        return COSEGMENTATION_UNARY_WEIGHT * resize_maps(scores.flatten(0, 1) - decision_level, size)

    def fit_foreground_model(
        self, samples: ForegroundSamples, weights: Tensor, template: Tensor, is_final: bool
    ) -> PatchForegroundModel:
        features = samples.patch_features
        class_weights = F.avg_pool2d(samples.class_weights, SUBPATCH_COUNT) * weights[:, None, None, None]
        if not is_final:
            classifier_weights = fit_lda(features, class_weights, REFINEMENT_RIDGE)
            return PatchForegroundModel(template, classifier_weights, None, unary_weight=REFINEMENT_UNARY_WEIGHT)
        classifier_weights = fit_lda(features, class_weights, FINAL_RIDGE)
        targets = F.pixel_unshuffle(samples.class_weights[:, :1] - samples.class_weights[:, 1:], SUBPATCH_COUNT)
        regressor = fit_subpatch_regressor(features, classifier_weights, targets, class_weights.sum(1), SUBPATCH_RIDGE)
        return PatchForegroundModel(template, classifier_weights, regressor, decision_level=FINAL_DECISION_LEVEL)
