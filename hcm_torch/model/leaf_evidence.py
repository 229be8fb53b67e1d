"""The maps that leaves respond to (equation 3), and the channel that a leaf reads at a given angle."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.features.edgelets import STRIDE
from hcm_torch.model.tree import Tree

MIN_DIRECTION_COSINE = 0.5  # between a leaf's normal and a gradient that it responds to
GRADIENT_SATURATION = 0.7  # difference of the foreground probability across two cells that gives a response of 1


def compute_signed_gradients(foreground: Tensor, orientation_count: int) -> Tensor:
    """Return responses [view, 2 x orientation, h, w] in [0, 1] to the gradient of `foreground` [view, 1, h, w].

    Channel k is a boundary along the direction k x 180 / `orientation_count` degrees, with the foreground at +90
    degrees to it.
    """
    padded = F.pad(foreground, (1, 1, 1, 1), mode="replicate")
    gx = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]
    gy = padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
    magnitude = torch.hypot(gx, gy)
    angles = torch.arange(2 * orientation_count, device=foreground.device)[:, None, None] * (
        math.pi / orientation_count
    )
    aligned = (gy * angles.cos() - gx * angles.sin() - MIN_DIRECTION_COSINE * magnitude).relu_()
    return aligned / ((1 - MIN_DIRECTION_COSINE) * magnitude.clamp_min(GRADIENT_SATURATION))


@dataclass(frozen=True)
class LeafEvidence:
    """The evidence in the model's frame at a batch of poses."""

    maps: Tensor  # [view, channel, h, w] orientations, then any codewords, then any signed channels
    orientation_count: int
    has_signed_channels: bool = False

    def add_foreground(self, foreground: Tensor, weight: float) -> "LeafEvidence":
        """Append the signed channels: the edgelets plus `weight` times the gradient of `foreground` [view, 1, h, w]."""
        edgelets = self.maps[:, : self.orientation_count].repeat(1, 2, 1, 1)
        signed = edgelets.add_(compute_signed_gradients(foreground, self.orientation_count), alpha=weight)
        return LeafEvidence(torch.cat([self.maps, signed], 1), self.orientation_count, has_signed_channels=True)

    def select_channels(self, tree: Tree, angles: Tensor) -> Tensor:
        """Return the channel [..., leaf, k] that each leaf reads at `angles` [..., leaf, k], in radians."""
        count = self.orientation_count
        direction = (angles * (count / math.pi)).round().long()
        channels = torch.where(tree.leaf_channels[:, None] < count, direction % count, tree.leaf_channels[:, None])
        if not self.has_signed_channels:
            return channels
        polarities = tree.leaf_polarities[:, None]
        signed = (direction + count * (polarities < 0)) % (2 * count) + (self.maps.shape[1] - 2 * count)
        return torch.where(polarities == 0, channels, signed)

    def locate_cells(self, positions: Tensor) -> Tensor:
        """Return the column and row [..., 2] of the cells nearest to `positions` [..., 2] in model pixels."""
        height, width = self.maps.shape[-2:]
        x, y = (positions / STRIDE).unbind(-1)
        return torch.stack([x + (width - 1) / 2, y + (height - 1) / 2], -1).round().long()

    def sample_responses(self, tree: Tree, states: Tensor) -> Tensor:
        """Return the responses [view, leaf, k] of the leaves in `states` [view, leaf, k, 4]; 0 outside the maps."""
        height, width = self.maps.shape[-2:]
        x, y = self.locate_cells(states[..., :2]).unbind(-1)
        channels = self.select_channels(tree, states[..., 2])
        index = (channels * height + y.clamp(0, height - 1)) * width + x.clamp(0, width - 1)
        valid_mask = (x >= 0) & (x < width) & (y >= 0) & (y < height)
        return self.maps.flatten(1).gather(1, index.flatten(1)).view_as(index) * valid_mask
