"""Affine transforms as [..., 2, 3] matrices, sampling grids, and bilinear sampling.

A frame is a rectangle of pixels whose origin is its center. A pose maps frame coordinates to image coordinates.
"""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.ops.transfer import get_constant, upload_tensor

Size = tuple[int, int]  # height, width


def get_size(maps: Tensor) -> Size:
    """Return the height and width of `maps` [..., H, W]."""
    return maps.shape[-2], maps.shape[-1]


def make_similarity(translation: Tensor, angle: Tensor, scale: Tensor, mirrored: Tensor | None = None) -> Tensor:
    """Return [..., 2, 3]: negate x where `mirrored`, rotate by `angle` radians, scale, add `translation` [..., 2]."""
    cos = scale * angle.cos()
    sin = scale * angle.sin()
    first_column = (cos, sin) if mirrored is None else (torch.where(mirrored, -value, value) for value in (cos, sin))
    xx, yx = first_column
    entries = torch.broadcast_tensors(xx, -sin, translation[..., 0], yx, cos, translation[..., 1])
    return torch.stack(entries, -1).unflatten(-1, (2, 3))


def transform_points(transform: Tensor, points: Tensor) -> Tensor:
    """Apply `transform` [..., 2, 3] to `points` [..., n, 2]."""
    return points @ transform[..., :2].mT + transform[..., None, :, 2]


def compose_transforms(outer: Tensor, inner: Tensor) -> Tensor:
    """Return the transform that applies `inner` and then `outer`."""
    product = outer[..., :2] @ inner
    return torch.cat([product[..., :2], product[..., 2:] + outer[..., 2:]], -1)


def translate_pose(pose: Tensor, offset: Tensor) -> Tensor:
    """Return the pose of a frame whose center is at `offset` [..., 2] in the frame of `pose` [..., 2, 3]."""
    center = transform_points(pose, offset[..., None, :]).mT
    return torch.cat([pose[..., :2].expand(*center.shape[:-1], 2), center], -1)


def scale_pose(pose: Tensor, factor: Tensor) -> Tensor:
    """Return the pose of a concentric frame, `factor` [...] times as large as that of `pose` [..., 2, 3]."""
    return torch.cat([pose[..., :2] * factor[..., None, None], pose[..., 2:]], -1)


def invert_similarity(pose: Tensor) -> Tensor:
    linear = pose[..., :2].mT / get_scale(pose)[..., None, None] ** 2
    return torch.cat([linear, -linear @ pose[..., 2:]], -1)


def get_scale(pose: Tensor) -> Tensor:
    return torch.hypot(pose[..., 0, 1], pose[..., 1, 1])


def get_angle(pose: Tensor) -> Tensor:
    """Return the rotation in radians, from +x toward +y."""
    return torch.atan2(-pose[..., 0, 1], pose[..., 1, 1])


def is_mirrored(pose: Tensor) -> Tensor:
    return pose[..., 0, 0] * pose[..., 1, 1] < pose[..., 0, 1] * pose[..., 1, 0]


@lru_cache(maxsize=256)
def make_grid(size: Size, device: torch.device, step: float = 1.0) -> Tensor:
    """Return the centers [height, width, 2] (x, y) of cells that are `step` pixels wide, around the origin.

    The result is cached, and must not be modified. Its x and y are each contiguous.
    """
    y, x = ((torch.arange(length, device="cpu", dtype=torch.float32) - (length - 1) / 2) * step for length in size)
    return upload_tensor(torch.stack(torch.meshgrid(x, y, indexing="xy")), device).movedim(0, -1)


@lru_cache(maxsize=64)
def make_frame_grid(frame: Size, size: Size, device: torch.device) -> Tensor:
    """Return the centers [*size, 2] of the cells that divide `frame` into `size` rows and columns. It is cached."""
    x, y = make_grid(size, torch.device("cpu")).unbind(-1)
    return upload_tensor(torch.stack([x * (frame[1] / size[1]), y * (frame[0] / size[0])]), device).movedim(0, -1)


def sample_maps(maps: Tensor, points: Tensor, step: float = 1.0, padding_mode: str = "zeros") -> Tensor:
    """Sample `maps` [n, channel, H, W], whose cells are `step` pixels wide, at frame `points` [n, h, w, 2]."""
    if not maps.shape[1]:
        return maps.new_empty(len(maps), 0, *points.shape[1:3])
    height, width = maps.shape[-2:]
    scales = get_constant((2 / (step * width), 2 / (step * height)), points.device).view(2, 1, 1)
    planes = points.movedim(-1, 1)  # Arithmetic on a last dimension of size 2 is not vectorized.
    grid = torch.mul(planes, scales, out=planes.new_empty(planes.shape))
    return F.grid_sample(maps, grid.movedim(1, -1), padding_mode=padding_mode, align_corners=False)
