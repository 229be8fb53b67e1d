"""The frames around shapes. Frames of different sizes form a batch by dividing each into the same number of cells.

`frames` [shape, 2] always holds widths and heights in model pixels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.detection.template_matching import TemplateSearchConfig
from hcm_torch.ops.transforms import Size, get_size, make_grid, make_similarity, transform_points

MAX_LENGTH_RATIO = 1.45  # of the object's longer side to the object size
MIN_INSIDE_RATIO = 0.35  # of a shape's maximum, from which a cell is part of the object
FRAME_MULTIPLE = 8  # pixels


def round_frames(frames: Tensor) -> Tensor:
    return FRAME_MULTIPLE * (frames / FRAME_MULTIPLE).round()


def download_common_size(frames: Tensor) -> Size:
    """Return the height and width of the smallest frame that contains each of `frames`."""
    width, height = frames.amax(0).int().tolist()
    return height, width


def compute_cell_sizes(frames: Tensor, size: Size) -> Tensor:
    """Return the width and height [shape, 2] of the cells that divide `frames` into `size` rows and columns."""
    return torch.stack([frames[:, 0] / size[1], frames[:, 1] / size[0]], 1)


def make_cell_centers(frames: Tensor, size: Size) -> Tensor:
    """Return the centers [shape, *size, 2] of those cells."""
    return make_grid(size, frames.device) * compute_cell_sizes(frames, size)[:, None, None]


def compute_bounds(points: Tensor, is_inside: Tensor) -> tuple[Tensor, Tensor]:
    """Return the minimum and the maximum [shape, 2] of `points` [shape, h, w, 2] where `is_inside` [shape, h, w]."""
    is_outside = ~is_inside[..., None]
    low = points.masked_fill(is_outside, torch.inf).amin((1, 2))
    return low, points.masked_fill(is_outside, -torch.inf).amax((1, 2))


def fit_frames(shapes: Tensor, frames: Tensor, config: TemplateSearchConfig) -> tuple[Tensor, Tensor]:
    """Return the poses [shape, 2, 3] and the sizes of new frames that contain each shape at the standard size.

    `shapes` [shape, 1, h, w] cover `frames`.
    """
    is_inside = (shapes >= MIN_INSIDE_RATIO * shapes.amax((2, 3), keepdim=True))[:, 0]
    low, high = compute_bounds(make_cell_centers(frames, get_size(shapes)), is_inside)
    boxes = high - low + 2 * compute_cell_sizes(frames, get_size(shapes))
    scales = torch.maximum(boxes.prod(1).sqrt(), boxes.amax(1) / MAX_LENGTH_RATIO) / config.object_size
    poses = make_similarity((low + high) / 2, torch.zeros_like(scales), scales)
    return poses, round_frames(boxes / scales[:, None] + 2 * config.frame_margin * config.object_size)


def resample_shapes(shapes: Tensor, frames: Tensor, size: Size, poses: Tensor | None = None) -> Tensor:
    """Return `shapes` [shape, 1, h, w], which cover `frames`, in frames of `size` pixels at `poses` [shape, 2, 3].

    Without `poses`, the new frames are concentric with the old ones, and have the same scale.
    """
    points = make_grid(size, shapes.device).flatten(0, 1)
    points = points if poses is None else transform_points(poses, points)
    return F.grid_sample(shapes, (points * (2 / frames[:, None])).unflatten(1, size), align_corners=False)
