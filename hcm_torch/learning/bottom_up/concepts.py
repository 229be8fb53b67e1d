"""The vocabulary of one level, and its concepts' score maps. Lengths are in cells of the leaf evidence."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.ops.batch import TensorBatch
from hcm_torch.ops.itv import ITV_SIZE
from hcm_torch.ops.transforms import Size
from hcm_torch.parsing.score_maps import compute_distance_transform, sum_child_windows

CPU_CHUNK_CELLS = 4_000_000  # cells of score maps that are processed at once
CUDA_CHUNK_CELLS = 32 * CPU_CHUNK_CELLS
OUTSIDE_SCORE = -0.1  # of a concept outside a view


@dataclass(frozen=True)
class LevelGeometry:
    """The prior on μ of one level, and the tolerances of its concepts."""

    min_child_distance: int
    max_child_distance: int
    max_displacement: int  # of a child from its reference position
    displacement_cost: float  # response that a child loses at its maximum displacement
    max_overlap: float  # fraction of a concept's leaves that a better concept may cover
    spread_cost: float = 0.0  # of children that are `max_child_distance` from their parent


def split_into_chunks(map_count: int, map_size: int, device: torch.device) -> list[slice]:
    """Return slices of `map_count` maps of `map_size` elements that can be processed at once."""
    step = max(1, (CUDA_CHUNK_CELLS if device.type == "cuda" else CPU_CHUNK_CELLS) // map_size)
    return [slice(start, start + step) for start in range(0, map_count, step)]


@dataclass(frozen=True)
class Concepts(TensorBatch):
    """Concepts of one level, each composed of three concepts of the level below."""

    children: Tensor  # [concept, 3]
    offsets: Tensor  # [concept, 3, 2] whole cells from the concept to each child
    leaves: Tensor  # [concept, leaf, 3] x and y from the concept, and channel
    anchors: Tensor  # [concept, 2] the cell at which the concept recurs in aligned images; 0 in unaligned ones
    itv_shift: Tensor  # [concept, 12] the mean ITV of its cluster, less the ITV of `offsets`
    itv_variance: Tensor  # [concept, 12] of its cluster

    @classmethod
    def from_channels(cls, channel_count: int, device: torch.device) -> "Concepts":
        """Return level 0, which has one concept for each evidence channel."""
        channels = torch.arange(channel_count, device=device)
        no_offsets = channels.new_zeros(channel_count, 0, 2)
        leaves = F.pad(channels[:, None, None], (2, 0))
        no_itv = torch.zeros(channel_count, ITV_SIZE, device=device)
        return cls(no_offsets[..., 0], no_offsets, leaves, channels.new_zeros(channel_count, 2), no_itv, no_itv)


class ChildScoreMaps:
    """The score maps [concept, H, W, view] of a vocabulary and their distance transforms, as children of a level."""

    def __init__(self, maps: Tensor, geometry: LevelGeometry) -> None:
        self.size = (maps.shape[1], maps.shape[2])
        self.radius = geometry.max_displacement
        self.margin = self.radius + 1  # The last cell of the margin is out of reach of the view, and repeats beyond it.
        self.stiffness = torch.full((len(maps), 2), geometry.displacement_cost / self.radius**2, device=maps.device)
        self.maps = F.pad(maps, (0, 0, *(self.margin + self.radius,) * 4), value=OUTSIDE_SCORE)
        self.transformed = maps.new_empty(len(maps), *(side + 2 * self.margin for side in self.size), maps.shape[3])
        for chunk in split_into_chunks(len(maps), self.maps[0].numel(), maps.device):
            self.transformed[chunk] = compute_distance_transform(self.maps[chunk], self.radius, self.stiffness[chunk])

    def score_concepts(self, concepts: Concepts, corners: Tensor, size: Size) -> Tensor:
        """Return [concept, *size, view]: the mean response of each concept's leaves, less the displacement costs.

        Each concept's window begins at its cell in `corners` [concept, 2].
        """
        weights = torch.full(concepts.children.shape, 1 / 3, device=self.maps.device)
        child_corners = concepts.offsets + corners[:, None] + self.margin
        return sum_child_windows(self.transformed, concepts.children, child_corners, weights, size)
