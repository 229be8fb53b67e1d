"""The training images in batches, with their features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from hcm_torch.config.settings import SearchSettings, Settings
from hcm_torch.detection.template_matching import Proposals, TemplateMatcher, TemplateSearchConfig
from hcm_torch.features.edgelets import EdgeletConfig
from hcm_torch.features.image_batch import ImageBatch, ResizedImage
from hcm_torch.features.interface import FeatureExtractor
from hcm_torch.features.patch_features import PatchFeatureExtractor
from hcm_torch.features.pyramid import PyramidConfig, make_pyramid_layout
from hcm_torch.features.whitening import BackgroundStatistics
from hcm_torch.learning.border_affinity import compute_background_probability
from hcm_torch.learning.frames import download_common_size
from hcm_torch.ops.batch import split_evenly
from hcm_torch.ops.filters import blur_gaussian, resize_maps
from hcm_torch.ops.transforms import get_size, make_frame_grid, make_grid, sample_maps
from hcm_torch.segmentation.color_model import compute_class_weights

BATCH_SIZE = 24  # Hypotheses compete on the first batch; further batches only refine the chosen one.
MAX_CELL_COUNT = 30.0  # coarse cells along a training image's longer side
MIN_CELL_COUNT = 8.8
POSE_COUNT = 6  # proposed in each training image
FEATURE_TEMPLATE_STEP = 10  # model pixels per cell of the template of patch features
OBJECTNESS_WEIGHT = 6.0  # template score of a perfect contrast of objectness
SAMPLE_WEIGHT_EXPONENT = 3.0
MAX_CUDA_SPECTRUM_ELEMENTS = 1 << 28  # of the templates that a GPU matches at once, in 1 GiB


def compute_sample_weights(scores: Tensor) -> Tensor:
    """Return weights [..., image] in (0, 1] that down-weight images with low `scores` [..., image].

    Each score is divided by the 60th percentile of `scores`, clamped to [0.05, 1], and cubed.
    """
    reference_scores = scores.sort().values[..., int(0.6 * scores.shape[-1]), None].clamp_min(1e-3)
    return (scores / reference_scores).clamp(0.05, 1) ** SAMPLE_WEIGHT_EXPONENT


@dataclass(frozen=True)
class TrainingBatch:
    """A batch of training images on the device."""

    images: ImageBatch
    matcher: TemplateMatcher
    rows: slice  # indices of these images in the training set
    pyramids: Tensor | None = None  # `compute_pyramid` of `images`, if it is already known

    @property
    def device(self) -> torch.device:
        return self.images.device

    @property
    def features(self) -> FeatureExtractor:
        return self.matcher.features

    def replace_search_config(self, search: SearchSettings, config: TemplateSearchConfig) -> "TrainingBatch":
        matcher = TemplateMatcher(self.features, self.matcher.background, self.matcher.layout, search, config)
        return replace(self, matcher=matcher, pyramids=self._raw_cells)

    @cached_property
    def valid_mask(self) -> Tensor:
        """[image, H, W] of the pyramids."""
        return self.matcher.layout.compute_valid_mask(self.images)

    @cached_property
    def _raw_cells(self) -> Tensor:
        if self.pyramids is not None:
            return self.pyramids
        return self.features.compute_pyramid(self.images, self.matcher.layout)

    @cached_property
    def cells(self) -> Tensor:
        """The pyramids [image, channel, H, W], with the background's mean subtracted."""
        return (self._raw_cells - self.matcher.background.mean) * self.valid_mask[:, None]

    @cached_property
    def _background_probability(self) -> Tensor:
        return compute_background_probability(self.images)

    def compute_patch_class_weights(
        self, foreground: Tensor, poses: Tensor, points: Tensor, valid_mask: Tensor
    ) -> Tensor:
        """Return `compute_class_weights`, with what resembles the images' borders moved to the background.

        `foreground` and `valid_mask` [image x k, 1, h, w] are given at frame `points` under `poses` [image, k, 2, 3].
        """
        if self.images.patch_features.shape[1]:
            foreground = foreground * (1 - self.images.sample_maps(self._background_probability, poses, points))
        return compute_class_weights(foreground, valid_mask)

    def extract_templates(
        self, poses: Tensor, shape_priors: Tensor, frames: Tensor, objectness_weight: Tensor | float
    ) -> Tensor:
        """Return the cells [image, k, channel, h, w] at `poses` [image, k, 2, 3], masked by the dilated `shape_priors`.

        `shape_priors` is [k, 1, H, W], and the cells outside `frames` [k, 2] are 0. The channel of objectness, if there
        is one, holds a center-surround filter times `objectness_weight`, a number or [k, 1, 1, 1].
        """
        cell_size = self.features.pyramid.cell_size
        height, width = (2 * int(length / cell_size / 2 - 0.25) + 1 for length in download_common_size(frames))
        cells, valid_mask = (
            values.unflatten(0, poses.shape[:2])
            for values in self.features.compute_frame_cells(self.images, poses, (height, width))
        )
        points = make_grid((height, width), self.device, cell_size).expand(len(frames), -1, -1, -1)
        frame_masks = (points.abs() <= frames[:, None, None] / 2 - cell_size / 4).all(-1)[:, None]
        support = sample_maps(blur_gaussian(shape_priors, cell_size), points)
        support = (5 * support / support.amax((2, 3), keepdim=True).clamp_min(1e-6)).clamp_max(1) * frame_masks
        cells = (cells - self.matcher.background.mean[: cells.shape[2]]) * valid_mask * support
        # The objectness filter is the difference of the means inside and outside the shape, times its value here.
        shapes = sample_maps(blur_gaussian(shape_priors, cell_size / 3), points)
        regions = torch.stack([shapes, 1 - shapes]) * frame_masks
        inside, outside = regions / regions.sum((3, 4), keepdim=True).clamp_min(1e-6)
        contrast_filters = inside - outside
        objectness = self.images.sample_maps(self.images.objectness, poses, points).unflatten(0, poses.shape[:2])
        contrast = (objectness * contrast_filters).sum((3, 4), keepdim=True).relu()
        return torch.cat([cells, OBJECTNESS_WEIGHT * objectness_weight * contrast * contrast_filters], 2)

    def extract_feature_templates(self, poses: Tensor, shape_prior: Tensor) -> Tensor:
        """Return each image's patch features [image, dimension, h, w] at its pose, weighted by `shape_prior`."""
        frame = get_size(shape_prior)
        size = (frame[0] // FEATURE_TEMPLATE_STEP, frame[1] // FEATURE_TEMPLATE_STEP)
        points = make_frame_grid(frame, size, self.device)
        features = self.images.sample_maps(self.images.patch_features, poses[:, None], points)
        weights = resize_maps(shape_prior, size)
        return features * (weights / weights.sum().clamp_min(1e-6))

    def match_templates(self, templates: Tensor) -> Proposals:
        """Return the best poses [image x k, POSE_COUNT] under each image's `templates` [image x k, channel, h, w].

        A single template is matched in every image.
        """
        count = max(len(templates), len(self.images))
        rows = torch.arange(count, device=self.device) // (count // len(self.images))
        element_count = len(self.matcher.rotations) * self.cells[0].numel()
        chunk_size = max(1, MAX_CUDA_SPECTRUM_ELEMENTS // element_count) if self.device.type == "cuda" else 2
        proposals = []
        for chunk in split_evenly(count, chunk_size):
            if len(templates) > 1 or not chunk.start:
                spectra = self.matcher.compute_template_spectra(templates[chunk])
            cells, valid_mask = self.cells[rows[chunk]], self.valid_mask[rows[chunk]]
            proposals.append(self.matcher.propose_poses(cells, valid_mask, spectra, POSE_COUNT))
        return Proposals.cat(proposals)


def _fit_feature_extractor(
    images: Sequence[ResizedImage], settings: Settings, device: torch.device
) -> FeatureExtractor:
    config = EdgeletConfig(settings.edges.color, settings.edges.orientations)
    edgelets = FeatureExtractor(config, PyramidConfig(), use_objectness=settings.learn.use_object_discovery)
    if settings.evidence.name == "edges":
        return edgelets
    generator = torch.Generator().manual_seed(settings.seed)
    return PatchFeatureExtractor.fit(edgelets, edgelets.prepare_images(images, device), settings.evidence, generator)


@dataclass(frozen=True)
class TrainingSet:
    """All training images. Only `primary_batch` stays on the device."""

    images: Sequence[ResizedImage]
    primary_batch: TrainingBatch

    @classmethod
    def from_images(
        cls, images: Sequence[ResizedImage], settings: Settings, config: TemplateSearchConfig, device: torch.device
    ) -> "TrainingSet":
        """Fit the feature extractor and the background statistics to the first batch of `images`."""
        features = _fit_feature_extractor(images[:BATCH_SIZE], settings, device)
        batch = features.prepare_images(images[:BATCH_SIZE], device)
        layout = make_pyramid_layout(MAX_CELL_COUNT, MIN_CELL_COUNT, device)
        cells = features.compute_pyramid(batch, layout)
        whitened_count = cells.shape[1] - batch.objectness.shape[1]
        valid_mask = layout.compute_valid_mask(batch)
        background = BackgroundStatistics.fit(cells, valid_mask, features.orientation_count, whitened_count)
        matcher = TemplateMatcher(features, background, layout, settings.search, config)
        return cls(images, TrainingBatch(batch, matcher, slice(0, len(batch)), cells))

    def select_images(self, indices: Sequence[int]) -> "TrainingSet":
        """Return the images at `indices`, with the same feature extractor and background statistics."""
        primary = self.primary_batch
        images = [self.images[index] for index in indices]
        batch = primary.features.prepare_images(images[:BATCH_SIZE], primary.device)
        return TrainingSet(images, TrainingBatch(batch, primary.matcher, slice(0, len(batch))))

    def __iter__(self) -> Iterator[TrainingBatch]:
        primary = self.primary_batch
        yield primary
        for start in range(BATCH_SIZE, len(self.images), BATCH_SIZE):
            batch = primary.features.prepare_images(self.images[start : start + BATCH_SIZE], primary.device)
            yield TrainingBatch(batch, primary.matcher, slice(start, start + len(batch)))
