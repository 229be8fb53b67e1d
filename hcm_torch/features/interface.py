"""The interface through which features reach learning and detection, and its implementation for edgelets.

A `FeatureExtractor` supplies the leaf channels. It fits a `ForegroundModel` to an object, which supplies terms of the
pose score and unary terms of the graph cut. `patch_features.py` extends both for a backbone.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hcm_torch.config.settings import EvidenceSettings
from hcm_torch.features.edgelets import STRIDE, EdgeletConfig, compute_edgelets, subtract_background
from hcm_torch.features.image_batch import ImageBatch, ResizedImage, WarpedCrops
from hcm_torch.features.objectness import compute_image_objectness
from hcm_torch.features.pyramid import PyramidConfig, PyramidLayout, normalize_cells
from hcm_torch.ops.batch import TensorBatch, TensorContainer, split_for_cache
from hcm_torch.ops.filters import get_resize_matrix, resize_maps
from hcm_torch.ops.transfer import get_constant
from hcm_torch.ops.transforms import Size, make_grid

CONTENT_MARGIN = 8  # pixels beyond an image's extent that its edgelets depend on


@dataclass(frozen=True)
class LeafFeatures(TensorBatch):
    """The features of the model's frame at a batch of poses."""

    crops: WarpedCrops  # H x W
    edgelets: Tensor  # [view, orientation, H / 2, W / 2]
    evidence: Tensor  # [view, channel, H / 2, W / 2] what the leaves respond to; the orientations come first


@dataclass(frozen=True)
class ForegroundSamples(TensorBatch):
    """Patch features of aligned training images, with their segmentation."""

    patch_features: Tensor  # [image, dimension, h, w]
    class_weights: Tensor  # [image, 2, 3 h, 3 w] weight of each sub-patch cell as foreground and as background


@dataclass(frozen=True)
class ForegroundModel(TensorContainer):
    """The appearance of an object in the features. Edgelets act through the leaves alone, so this one adds nothing."""

    def replace_template(self, template: Tensor) -> "ForegroundModel":
        """Return a copy whose feature template is `template` [1 or image, dimension, h, w]."""
        return self

    def compute_pose_scores(self, images: ImageBatch, poses: Tensor, frame: Size, shape_priors: Tensor) -> list[Tensor]:
        """Return additive score terms, each [image x k], of `poses` [image, k, 2, 3].

        `shape_priors` [image x k, 1, H / 2, W / 2] is the foreground probability under each pose's parse.
        """
        return []

    def extract_roi_features(
        self, extractor: "FeatureExtractor", images: ImageBatch, poses: Tensor, shape_prior: Tensor
    ) -> Tensor:
        """Return patch features [image, dimension, h, w] of the frame of `shape_prior` at `poses` [image, 2, 3]."""
        return shape_prior.new_empty(len(poses), 0, 1, 1)

    def compute_unary_terms(self, roi_features: Tensor, size: Size) -> Tensor:
        """Return the foreground log-odds [view, 1, *size] of `roi_features`."""
        return roi_features.new_zeros(len(roi_features), 1, *size)


@dataclass(frozen=True)
class FeatureExtractor(TensorContainer):
    """Computes edgelet channels, followed by one channel for each of an image batch's `codeword_scores`."""

    edgelets: EdgeletConfig
    pyramid: PyramidConfig
    use_objectness: bool  # whether the pyramid has a last channel of objectness

    @property
    def peak_score_ratio(self) -> float:
        """The template score of a small instance, relative to that of a training image's."""
        return 1.0

    @property
    def orientation_count(self) -> int:
        return self.edgelets.orientation_count

    def get_source(self) -> EvidenceSettings:
        """Return the settings that reproduce these features, with the revision of any pretrained weights."""
        return EvidenceSettings()

    def replace_source(self, source: EvidenceSettings) -> "FeatureExtractor":
        """Return a copy that loads any pretrained weights as `source` specifies."""
        return self

    def verify_weights(self) -> None:
        """Raise HcmError if pretrained weights differ from those that the extractor was fitted with."""

    def prepare_images(self, images: Sequence[ResizedImage], device: torch.device) -> ImageBatch:
        """Return `images` on `device`, with the features that do not depend on a pose."""
        batch = ImageBatch.from_images(images, device)
        return replace(batch, objectness=compute_image_objectness(batch)) if self.use_objectness else batch

    def extract_leaf_features(self, images: ImageBatch, poses: Tensor, frame: Size) -> LeafFeatures:
        """Return the features of the image x k views of `frame` under `poses` [image, k, 2, 3]."""
        chunks = []
        for chunk in split_for_cache(len(poses), poses.shape[1] * math.prod(frame), poses.device):
            crops = images[chunk].sample_crops(poses[chunk], make_grid(frame, poses.device))
            responses = compute_edgelets(crops, self.edgelets)
            evidence = subtract_background(responses, crops.valid_mask, self.edgelets)
            chunks.append(LeafFeatures(crops, responses, evidence))
        return LeafFeatures.cat(chunks)

    def _compute_image_edgelets(self, images: ImageBatch, poses: Tensor, pixel_count: int) -> Tensor:
        """Return the responses in a square of `pixel_count` pixels along each side, at `poses` that center it.

        The CPU omits the last rows and columns if they are outside all `images`. A GPU would wait for their extent.
        """
        points = make_grid((pixel_count, pixel_count), images.device, 1 / pixel_count)
        if not points.is_cuda:
            lengths = (images.extent.amax(0) * pixel_count + CONTENT_MARGIN).tolist()
            width, height = (4 * math.ceil(length / 4) for length in lengths)
            points = points[:height, :width]
        return compute_edgelets(images.sample_crops(poses, points, 1 / pixel_count), self.edgelets)

    def compute_pyramid(self, images: ImageBatch, layout: PyramidLayout, max_cell_count: float = math.inf) -> Tensor:
        """Return the coarse cells [image, channel, H, W] of every level of `layout`.

        `max_cell_count` is that of `PyramidLayout.group_levels`.
        """
        device = images.device
        maps = (images.codeword_scores, images.objectness)
        channel_counts = [self.orientation_count, *(values.shape[1] for values in maps)]
        pyramids = torch.zeros(len(images), sum(channel_counts), *layout.size, device=device)
        cells, *map_cells = pyramids.split(channel_counts, 1)
        centered = get_constant(((1, 0, 0.5), (0, 1, 0.5)), device).expand(len(images), 1, 2, 3)
        for pixel_count, levels in layout.group_levels(self.pyramid, max_cell_count).items():
            for chunk in split_for_cache(len(images), pixel_count**2, device):
                responses = self._compute_image_edgelets(images[chunk], centered[chunk], pixel_count)
                for top, left, side in levels:
                    pooling = get_resize_matrix(pixel_count // STRIDE, side, True, device)
                    rows, columns = (pooling[:length] for length in responses.shape[2:])
                    cells[chunk, :, top : top + side, left : left + side] = rows.T.contiguous() @ (responses @ columns)
        for top, left, side in layout.levels:
            level = cells[..., top : top + side, left : left + side]
            level.copy_(normalize_cells(level, self.pyramid.local_mean_weight))
        centers = layout.cell_geometry[..., :2] - 0.5
        for chunk in split_for_cache(len(images), math.prod(layout.size), device):
            for values, channels in zip(maps, map_cells, strict=True):
                channels[chunk] = images[chunk].sample_maps(values[chunk], centered[chunk], centers)
        return pyramids

    def compute_frame_cells(self, images: ImageBatch, poses: Tensor, size: Size) -> tuple[Tensor, Tensor]:
        """Return coarse cells [image x k, channel, *size] around `poses` [image, k, 2, 3], and their valid mask."""
        config = self.pyramid
        height, width = (4 * round(length * config.pixels_per_cell / 4) for length in size)
        steps = get_constant((size[1] / width, size[0] / height), poses.device) * config.cell_size
        points = make_grid((height, width), poses.device) * steps
        crops = images.sample_crops(poses, points, size[0] / height * config.cell_size)
        cells = normalize_cells(resize_maps(compute_edgelets(crops, self.edgelets), size), config.local_mean_weight)
        cell_centers = make_grid(size, poses.device, config.cell_size)
        codeword_cells = images.sample_maps(images.codeword_scores, poses, cell_centers)
        return torch.cat([cells, codeword_cells], 1), resize_maps(crops.valid_mask, size) > 0.5

    def compute_cosegmentation_terms(
        self, patch_features: Tensor, class_weights: Tensor, decision_level: float, size: Size
    ) -> Tensor:
        """Return foreground log-odds [image x k, 1, *size] from k classifiers, each fitted to all the images together.

        `patch_features` is [image, k, dimension, h, w] and `class_weights` [image, k, 2, h, w]. `decision_level`, from
        -1 at the background's mean to 1 at the foreground's, is the classifier output whose log-odds are 0.
        """
        return class_weights.new_zeros(class_weights.shape[:2].numel(), 1, *size)

    def fit_foreground_model(
        self, samples: ForegroundSamples, weights: Tensor, template: Tensor, is_final: bool
    ) -> ForegroundModel:
        """Fit to `samples` with image `weights` [image]; `template` [1, dimension, h, w] is their mean feature map.

        A model that is not final is regularized more, so that refinement can still add parts to the foreground.
        """
        return ForegroundModel()


def make_evidence_grid(frame: Size, device: torch.device) -> Tensor:
    """Return the centers [H / 2, W / 2, 2] of the cells of `LeafFeatures.evidence` in `frame`."""
    return make_grid((frame[0] // STRIDE, frame[1] // STRIDE), device, STRIDE)
