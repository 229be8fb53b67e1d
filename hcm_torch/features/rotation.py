"""Rotation and mirroring of feature maps, whose first channels are orientations."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.ops.batch import TensorBatch
from hcm_torch.ops.transforms import invert_similarity, make_grid, make_similarity, transform_points


@dataclass(frozen=True)
class FeatureRotations(TensorBatch):
    """Operators that mirror square maps and then rotate them about their center. The leading shape is [p] or [n, p]."""

    points: Tensor  # [..., cell, 2] the source of each cell, in coordinates in which the maps span [-1, 1]
    mixing: Tensor  # [..., channel, channel]

    @classmethod
    def from_angles(
        cls, angles: Tensor, mirrored: Tensor, channel_count: int, side: int, orientation_count: int
    ) -> "FeatureRotations":
        """`angles` are in radians. The orientations are interpolated circularly; other channels are only resampled."""
        device = angles.device
        poses = make_similarity(torch.zeros(2, device=device), angles, torch.ones_like(angles), mirrored)
        points = transform_points(invert_similarity(poses), make_grid((side, side), device).flatten(0, 1))
        index = torch.arange(orientation_count, device=device)
        target = torch.where(mirrored[..., None], -index, index) + angles[..., None] * (orientation_count / math.pi)
        half_period = orientation_count / 2
        distance = (index[:, None] - target[..., None, :] + half_period) % orientation_count - half_period
        mixing = torch.eye(channel_count, device=device).repeat(*angles.shape, 1, 1)
        mixing[..., :orientation_count, :orientation_count] = (1 - distance.abs()).relu()
        return cls(points * (2 / side), mixing)

    def rotate_maps(self, maps: Tensor) -> Tensor:
        """Return [n, p, channel, side, side] for `maps` [n, channel, side, side]."""
        resampled = F.grid_sample(maps, self.points.expand(len(maps), -1, -1, -1), align_corners=False)
        return (self.mixing @ resampled.transpose(1, 2)).unflatten(-1, maps.shape[2:])
