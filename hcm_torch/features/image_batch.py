"""Images of any shape as one tensor, and crops of them in any frame.

Image coordinates start at the top left corner, in units of the image's longer side.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.features.resized_image import ResizedImage
from hcm_torch.ops.batch import TensorBatch, split_for_cache
from hcm_torch.ops.filters import downsample_2x
from hcm_torch.ops.transfer import get_constant, upload_array, upload_stacked
from hcm_torch.ops.transforms import Size, compose_transforms, get_scale, make_frame_grid, make_grid

# From 8-bit RGB to lightness, red-green and yellow-blue, in about the units of Lab with its chroma axes doubled.
RGB_TO_OPPONENT = ((0.118, 0.231, 0.043), (0.275, -0.353, 0.078), (0.118, 0.196, -0.314))
NO_PADDING = np.zeros((2, 3))  # a content transform that maps every point inside
MIPMAP_LEVEL_COUNT = 3  # below the full resolution


@cache
def _get_atlas_table(side: int, device: torch.device) -> Tensor:
    """Return [level, 4, 2, 1]: the limits of x and y in each mipmap level, and their scale and offset in the atlas."""
    level = torch.arange(MIPMAP_LEVEL_COUNT + 1, dtype=torch.float32)[:, None, None]
    level_size = 0.5**level  # as a fraction of `side`
    center = torch.cat([1 - 2 * level_size, torch.ones_like(level_size)], 1) * (level > 0) + level_size / 2
    limit = (1 - 1 / (level_size * side)).expand_as(center)
    atlas_scale = torch.tensor([[1], [2 / 3]], dtype=torch.float32)
    return torch.stack([-limit, limit, level_size * atlas_scale, 2 * center * atlas_scale - 1], 1).to(device)


def _get_mipmap_level(atlas: Tensor, level: int) -> Tensor:
    side = atlas.shape[-1]
    level_side = side >> level
    return atlas[..., side : side + level_side, side - 2 * level_side : side - level_side]


def _fill_atlas(atlas: Tensor, rgb: Tensor) -> None:
    """Write the opponent colors of `rgb` [image, side, side, 3] and their mipmaps to `atlas`, an `ImageBatch.color`."""
    side = rgb.shape[1]
    level = atlas[:, :, :side]
    matrices = get_constant(RGB_TO_OPPONENT, rgb.device).expand(len(rgb), -1, -1)
    torch.bmm(matrices, rgb.flatten(1, 2).float().mT, out=level.view(len(rgb), 3, -1))
    atlas[:, :, side:].zero_()
    for index in range(1, MIPMAP_LEVEL_COUNT + 1):
        level = _get_mipmap_level(atlas, index).copy_(downsample_2x(level))


@dataclass(frozen=True)
class WarpedCrops(TensorBatch):
    """Images resampled in a frame. One such crop is a view."""

    color: Tensor  # [view, 3, H, W] opponent colors
    valid_mask: Tensor  # [view, 1, H, W] 1 inside the image, 0 outside it and on its padding


@dataclass(frozen=True)
class ImageBatch(TensorBatch):
    """Square images with their mipmaps. The feature maps have no channels until a `FeatureExtractor` fills them."""

    color: Tensor  # [image, 3, 3 side / 2, side] the image, and below it the mipmap levels in a row
    extent: Tensor  # [image, 2] width and height in image coordinates
    to_content: Tensor  # [image, 2, 3] maps the part that is not padding into [-1, 1]
    objectness: Tensor  # [image, 1, n, n] from 0 to 1
    patch_features: Tensor  # [image, dimension, n, n]
    codeword_scores: Tensor  # [image, codeword, n, n] the weighted similarity of each patch to each codeword

    @classmethod
    def from_images(cls, images: Sequence[ResizedImage], device: torch.device) -> "ImageBatch":
        rgb = upload_stacked([image.pixels for image in images], device)
        side = rgb.shape[1]
        color = torch.empty(len(rgb), 3, side + side // 2, side, dtype=torch.float32, device=device)
        for chunk in split_for_cache(len(rgb), side * side, device):
            _fill_atlas(color[chunk], rgb[chunk])
        sizes = upload_array(np.array([image.size for image in images], np.float32), device)
        no_channels = color.new_empty(len(images), 0, 1, 1)
        transforms = np.stack([NO_PADDING if image.to_content is None else image.to_content for image in images])
        to_content = upload_array(transforms.astype(np.float32), device)
        extent = sizes / sizes.amax(1, keepdim=True)
        return cls(color, extent, to_content, no_channels, no_channels, no_channels)

    def slice_rows(self, rows: np.ndarray) -> list["ImageBatch"]:
        """Return views whose concatenation holds the images at the indices `rows` [n], so that it is the only copy."""
        runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
        return [self[int(run[0]) : int(run[-1]) + 1] for run in runs if len(run)]

    @property
    def side(self) -> int:
        return self.color.shape[3]

    @property
    def device(self) -> torch.device:
        return self.color.device

    def get_mipmap_level(self, level: int) -> Tensor:
        """Return the colors [image, 3, n, n] that are reduced by 2 ** `level`, for a `level` of 1 or more."""
        return _get_mipmap_level(self.color, level)

    def _may_have_padding(self) -> bool:
        """Return whether any image has padding, or True on CUDA, where the test would synchronize."""
        return self.to_content.is_cuda or bool(self.to_content.any())

    def _project_points(self, poses: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """Map frame `points` [..., H, W, 2] by `poses` [image, k, 2, 3] to coordinates in which an image spans [-1, 1].

        Returns the coordinates [image, k, 2, H x W] and their valid mask [image x k, 1, H, W]. The axis of x and y is
        not last, because arithmetic on a last dimension of size 2 is not vectorized.
        """
        x, y = (axis.flatten(-2)[..., None, :].contiguous() for axis in points.unbind(-1))
        transforms = poses / (self.extent[:, None, :, None] / 2) - get_constant((0, 0, 1), poses.device)
        if self._may_have_padding():
            transforms = torch.cat([transforms, compose_transforms(self.to_content[:, None], poses)], 2)
        mapped = (transforms[..., :1] * x).addcmul_(transforms[..., 1:2], y).add_(transforms[..., 2:])
        return mapped[:, :, :2], mapped.abs().amax(2).lt_(1).view(-1, 1, *points.shape[-3:-1])

    def compute_valid_mask(self, points: Tensor) -> Tensor:
        """Return [image, H, W]: whether `points` [image or 1, H, W, 2], in image coordinates, are on the content."""
        x, y = (axis.contiguous() for axis in points.unbind(-1))
        valid_mask = (x < self.extent[:, 0, None, None]) & (y < self.extent[:, 1, None, None])
        if self._may_have_padding():
            for a, b, c in self.to_content.permute(1, 2, 0)[..., None, None]:
                valid_mask &= (a * x).addcmul_(b, y).add_(c).abs_() < 1
        return valid_mask

    def compute_content_mask(self, size: Size) -> Tensor:
        """Return maps [image, 1, *size] that cover the images: 1 on the content, and 0 on padding."""
        points = (make_grid(size, self.device, 1 / size[0]) + 0.5) * self.extent[:, None, None]
        return self.compute_valid_mask(points)[:, None].float()

    @staticmethod
    def _interpolate_maps(maps: Tensor, coordinates: Tensor, valid_mask: Tensor) -> Tensor:
        values = F.grid_sample(maps, coordinates.mT, padding_mode="border", align_corners=False)
        return values.transpose(1, 2).reshape(len(valid_mask), -1, *valid_mask.shape[2:])

    def sample_maps(self, maps: Tensor, poses: Tensor, points: Tensor) -> Tensor:
        """Sample `maps` [image, channel, n, n], which cover the images, at frame `points` [..., H, W, 2].

        `poses` is [image, k, 2, 3]. Returns [image x k, channel, H, W], with 0 outside an image.
        """
        if not maps.shape[1]:
            return maps.new_empty(len(poses) * poses.shape[1], 0, *points.shape[-3:-1])
        coordinates, valid_mask = self._project_points(poses, points)
        return self._interpolate_maps(maps, coordinates, valid_mask) * valid_mask

    def crop_frame(self, poses: Tensor, frame: Size, size: Size) -> WarpedCrops:
        """Return crops of `size` that cover the whole `frame` at `poses` [image, 2, 3]."""
        return self.sample_crops(poses[:, None], make_frame_grid(frame, size, poses.device), frame[0] / size[0])

    def sample_crops(self, poses: Tensor, points: Tensor, step: Tensor | float = 1.0) -> WarpedCrops:
        """Return the image x k crops at frame `points` [..., H, W, 2] under `poses` [image, k, 2, 3].

        `step`, a number or [k], is the distance between the points in frame pixels, and selects the mipmap levels.
        """
        coordinates, valid_mask = self._project_points(poses, points)
        pixels_per_step = get_scale(poses) * step * self.side / self.extent.prod(1, keepdim=True).sqrt()
        levels = pixels_per_step.log2_().add_(0.25).clamp_(0, MIPMAP_LEVEL_COUNT).nan_to_num_().long()
        low, high, scale, offset = _get_atlas_table(self.side, self.device)[levels].unbind(2)
        coordinates = coordinates.clamp_min_(low).clamp_max_(high).mul_(scale).add_(offset)
        return WarpedCrops(self._interpolate_maps(self.color, coordinates, valid_mask), valid_mask)
