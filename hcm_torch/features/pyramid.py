"""Edgelet responses pooled into coarse cells, and the layout of a scale pyramid of such cells in one map."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from hcm_torch.features.image_batch import ImageBatch
from hcm_torch.ops.batch import TensorContainer
from hcm_torch.ops.filters import blur_binomial
from hcm_torch.ops.transfer import upload_array
from hcm_torch.ops.transforms import Size, make_grid

LEVELS_PER_OCTAVE = 4
LEVEL_GAP = 7  # empty cells between the levels of a pyramid
CONTRAST_EXPONENT = 0.25  # A cell's standard deviation is proportional to pixels_per_cell ** -0.25, from 3 to 7.
FFT_MULTIPLE = 16  # of the map's height and width

Level = tuple[int, int, int]  # top, left and side


@dataclass(frozen=True)
class PyramidConfig:
    """Constants of the coarse cells. A model stores the values that it was learned with."""

    cell_size: float = 7.5  # in model pixels
    pixels_per_cell: float = 6.0  # resolution at which edgelets are computed
    local_mean_weight: float = 0.75  # of the neighborhood mean that is subtracted from a cell
    shared_level_count: int = 2  # consecutive levels that pool the same edgelet responses


def normalize_cells(pooled: Tensor, local_mean_weight: float) -> Tensor:
    """Return the square root of the `pooled` responses [n, orientation, h, w], less their local mean."""
    cells = (pooled + 1e-3).sqrt_()
    return cells.sub_(blur_binomial(blur_binomial(cells.mean(1, keepdim=True))), alpha=local_mean_weight)


@dataclass(frozen=True)
class PyramidLayout(TensorContainer):
    """The positions of a pyramid's levels in one map, which one FFT then searches."""

    levels: tuple[Level, ...]  # finest first
    cell_geometry: Tensor  # [H, W, 3] x, y and width of each cell in image coordinates; x is 2 between levels

    @property
    def size(self) -> Size:
        return self.cell_geometry.shape[0], self.cell_geometry.shape[1]

    def group_levels(self, config: PyramidConfig, max_cell_count: float) -> dict[int, tuple[Level, ...]]:
        """Return the levels by the pixel count, along an image's longer side, of the edgelets that they pool.

        The finest levels, if they have more than `max_cell_count` cells along it, share the next ones' edgelets.
        """
        groups: dict[int, tuple[Level, ...]] = {}
        for start in range(0, len(self.levels), config.shared_level_count):
            levels = self.levels[start : start + config.shared_level_count]
            pixel_count = 4 * round(math.sqrt(levels[0][2] * levels[-1][2]) * config.pixels_per_cell / 4)
            groups[pixel_count] = groups.get(pixel_count, ()) + levels
        if len(groups) > 1 and max(groups) > max_cell_count * config.pixels_per_cell:
            finest = groups.pop(max(groups))
            groups[max(groups)] += finest
        return groups

    def compute_contrast_gains(self, config: PyramidConfig, max_cell_count: float, pixels_per_cell: float) -> Tensor:
        """Return [H, W] the factors that give the levels the contrast that they would have at `pixels_per_cell`.

        The other arguments are those of `group_levels`. A cell that pools fewer responses varies more.
        """
        gains = np.ones(self.size, np.float32)
        for pixel_count, levels in self.group_levels(config, max_cell_count).items():
            for top, left, side in levels:
                resolution_ratio = pixel_count / side / pixels_per_cell
                gains[top : top + side, left : left + side] = resolution_ratio**CONTRAST_EXPONENT
        return upload_array(gains, self.cell_geometry.device)

    def compute_valid_mask(self, images: ImageBatch) -> Tensor:
        """Return [image, H, W]: whether each cell's center is inside the image."""
        return images.compute_valid_mask(self.cell_geometry[None, ..., :2])


def _pack_levels(sides: list[int], width: int) -> tuple[tuple[Level, ...], Size]:
    """Return levels of `sides` in a map of `width`, each as far up as the earlier ones allow, and the map's size."""
    first_free_rows = np.zeros(width, int)
    levels = []
    for side in sides:
        span = side + LEVEL_GAP
        tops = np.lib.stride_tricks.sliding_window_view(first_free_rows, span).max(1)
        top, left = int(tops.min()), int(tops.argmin())
        first_free_rows[left : left + span] = top + span
        levels.append((top, left, side))
    return tuple(levels), (FFT_MULTIPLE * math.ceil(first_free_rows.max() / FFT_MULTIPLE), width)


@cache
def make_pyramid_layout(max_cell_count: float, min_cell_count: float, device: torch.device) -> PyramidLayout:
    """Lay out levels with `max_cell_count` down to `min_cell_count` cells along an image's longer side."""
    level_count = max(1, 1 + round(LEVELS_PER_OCTAVE * math.log2(max_cell_count / min_cell_count)))
    sides = [round(max_cell_count / 2 ** (level / LEVELS_PER_OCTAVE)) for level in range(level_count)]
    min_width = FFT_MULTIPLE * math.ceil((sides[0] + LEVEL_GAP) / FFT_MULTIPLE)
    packings = (_pack_levels(sides, width) for width in range(min_width, 3 * min_width, FFT_MULTIPLE))
    levels, size = min(packings, key=lambda packing: math.prod(packing[1]))
    geometry = torch.tensor([2.0, 2.0, 1.0]).repeat(*size, 1)
    for top, left, side in levels:
        geometry[top : top + side, left : left + side, :2] = make_grid((side, side), geometry.device, 1 / side) + 0.5
        geometry[top : top + side, left : left + side, 2] = 1 / side
    return PyramidLayout(levels, upload_array(geometry.numpy(), device))
