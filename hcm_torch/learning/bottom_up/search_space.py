"""Where the bottom-up process searches for a concept: anywhere in an image, or at one position of aligned images."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.features.edgelets import STRIDE
from hcm_torch.features.image_batch import ImageBatch
from hcm_torch.features.interface import FeatureExtractor
from hcm_torch.learning.bottom_up.concepts import OUTSIDE_SCORE, ChildScoreMaps, Concepts, LevelGeometry
from hcm_torch.ops.batch import TensorBatch
from hcm_torch.ops.filters import dilate_maps
from hcm_torch.ops.transforms import Size, make_similarity, transform_points, translate_pose
from hcm_torch.parsing.score_maps import extract_windows

VIEW_SIZES = (84, 112, 148)  # pixels along the longer side of each unaligned image's views
EXCLUSION_GRID_SIZE = 28  # cells along an unaligned image's longer side in which instances are compared
ANCHOR_TOLERANCE = 2  # cells from its anchor within which an aligned concept has instances
POSITION_BLOCK_SIZE = 4  # cells; aligned compositions in different blocks are clustered separately
TYPICAL_EDGELET_COUNT = 200
MIN_EDGELET_RATIO = 0.23  # of an aligned edgelet's mean response to that of the best `TYPICAL_EDGELET_COUNT`


@dataclass(frozen=True)
class BestInstances(TensorBatch):
    """The best instance of each concept in each image, over all scales and mirror images."""

    scores: Tensor  # [concept, image] mean response of the leaves
    scale_indices: Tensor  # [concept, image]
    mirror_indices: Tensor  # [concept, image] 1 in the mirror image
    positions: Tensor  # [concept, image, 2] cells


@dataclass(frozen=True)
class UnalignedSpace:
    """The paper's search: every position of every image, at several scales."""

    maps: list[Tensor]  # for each scale, edgelet evidence [orientation, H, W, view]
    corner_poses: Tensor  # [scale, image, mirror, 2, 3] of a frame that is centered on cell (0, 0)

    # By level from 1; the last entry repeats.
    geometries: ClassVar[tuple[LevelGeometry, ...]] = (
        LevelGeometry(3, 6, 1, 0.03, 0.15),
        LevelGeometry(5, 13, 1, 0.03, 0.2),
        LevelGeometry(9, 24, 2, 0.03, 0.3),
        LevelGeometry(12, 32, 2, 0.03, 0.45),
        LevelGeometry(16, 40, 3, 0.03, 0.45),
    )
    instance_count: ClassVar[int] = 150  # of each view that are composed
    min_response_ratio: ClassVar[float] = 0.55  # of an instance's score to the mean score of the best edgelets
    leaf_block_size: ClassVar[int] = 3  # Two leaves of a concept in one block of cells count one edge twice.

    @classmethod
    def from_images(cls, images: ImageBatch, features: FeatureExtractor, mirror: bool) -> "UnalignedSpace":
        device = images.device
        mirrored = torch.tensor([False, True] if mirror else [False], device=device)
        width, height = images.extent.amax(0).tolist()
        maps = []
        corner_poses = []
        for size in VIEW_SIZES:
            frame = (8 * math.ceil(height * size / 8), 8 * math.ceil(width * size / 8))
            angle, scale = torch.tensor([0.0, 1 / size], device=device)
            poses = make_similarity(images.extent[:, None] / 2, angle, scale, mirrored)
            evidence = features.extract_leaf_features(images, poses, frame).evidence
            maps.append(evidence[:, : features.orientation_count].permute(1, 2, 3, 0).contiguous())
            corner = torch.tensor([STRIDE - frame[1], STRIDE - frame[0]], device=device) / 2
            corner_poses.append(translate_pose(poses, corner))
        return cls(maps, torch.stack(corner_poses))

    @property
    def image_count(self) -> int:
        return self.corner_poses.shape[1]

    def compute_position_keys(self, positions: Tensor, level: int) -> Tensor:
        """Return keys [triplet] that separate the compositions at `positions` [triplet, 3, 2] before clustering."""
        return torch.zeros_like(positions[:, 0, 0])

    def locate_children(self, vocabulary: Concepts, children: Tensor, positions: Tensor, level: int) -> Tensor:
        """Return the cells [concept, 3, 2] of `children` [concept, 3], given those of a cluster's medoid."""
        return positions - positions.float().mean(1, keepdim=True).round().long()

    def get_window_size(self, children: ChildScoreMaps) -> Size:
        """Return the size of the window, beginning at its anchor, in which a concept is parsed."""
        return children.size

    def compute_maps(self, children: ChildScoreMaps, concepts: Concepts) -> Tensor:
        """Return the score maps [concept, H, W, view] from which the next level is composed."""
        return children.score_concepts(concepts, concepts.anchors, children.size)

    def compute_poses(self, best: BestInstances) -> Tensor:
        """Return the poses [concept, image, 2, 3] of frames that are centered on the instances `best`."""
        images = torch.arange(self.image_count, device=best.scores.device)
        corners = self.corner_poses[best.scale_indices, images, best.mirror_indices]
        return translate_pose(corners, best.positions * float(STRIDE))

    def locate_leaves(self, concepts: Concepts, best: BestInstances) -> tuple[Tensor, Tensor, int]:
        """Return the arguments of competitive exclusion: the leaves' cells, the cells they cover, the cell count."""
        positions = transform_points(self.compute_poses(best), concepts.leaves[:, None, :, :2] * float(STRIDE))
        x, y = (positions * EXCLUSION_GRID_SIZE).long().clamp(0, EXCLUSION_GRID_SIZE - 1).unbind(-1)
        images = torch.arange(self.image_count, device=x.device)[:, None]
        cells = ((images * EXCLUSION_GRID_SIZE + y) * EXCLUSION_GRID_SIZE + x).flatten(1)
        return cells, cells, self.image_count * EXCLUSION_GRID_SIZE**2


@dataclass(frozen=True)
class AlignedSpace:
    """Images in the model's frame, where a coincidence must recur at one position. The methods are those above."""

    maps: list[Tensor]  # one scale: evidence [orientation, h, w, image]

    geometries: ClassVar[tuple[LevelGeometry, ...]] = (
        LevelGeometry(2, 5, 1, 0.15, 0.0, 0.8),
        LevelGeometry(2, 14, 2, 0.05, 0.0, 3.0),
        LevelGeometry(3, 60, 2, 0.05, 0.0, 7.0),
    )
    instance_count: ClassVar[int] = 320
    min_response_ratio: ClassVar[float] = 0.4
    leaf_block_size: ClassVar[int] = 1

    @classmethod
    def from_evidence(cls, evidence: Tensor, prune_edgelets: bool) -> "AlignedSpace":
        """`evidence` is [image, orientation, h, w]. `prune_edgelets` removes those that do not recur at their position.

        Otherwise one strong edgelet would let a composition with two accidental ones pass as a coincidence.
        """
        if prune_edgelets:
            mean_responses = torch.lerp(evidence, dilate_maps(evidence), 0.5).mean(0)
            typical_response = mean_responses.flatten().topk(TYPICAL_EDGELET_COUNT).values.mean()
            evidence = evidence * (mean_responses >= MIN_EDGELET_RATIO * typical_response)
        return cls([evidence.permute(1, 2, 3, 0).contiguous()])

    @property
    def image_count(self) -> int:
        return self.maps[0].shape[-1]

    def compute_position_keys(self, positions: Tensor, level: int) -> Tensor:
        """Above level 1, the children determine the position."""
        x, y = (positions.sum(1) // (3 * POSITION_BLOCK_SIZE)).unbind(-1)
        return (y * self.maps[0].shape[2] + x) * (level == 1)

    def locate_children(self, vocabulary: Concepts, children: Tensor, positions: Tensor, level: int) -> Tensor:
        return positions if level == 1 else vocabulary.anchors[children]

    def get_window_size(self, children: ChildScoreMaps) -> Size:
        return 1, 1

    def compute_maps(self, children: ChildScoreMaps, concepts: Concepts) -> Tensor:
        side = 2 * ANCHOR_TOLERANCE + 1
        windows = children.score_concepts(concepts, concepts.anchors - ANCHOR_TOLERANCE, (side, side))
        windows = F.pad(windows, (0, 0, 1, 1, 1, 1), value=OUTSIDE_SCORE)
        indices = torch.arange(len(concepts), device=windows.device)
        return extract_windows(windows, indices, ANCHOR_TOLERANCE + 1 - concepts.anchors, children.size)

    def locate_leaves(self, concepts: Concepts, best: BestInstances) -> tuple[Tensor, Tensor, int]:
        """All instances of a concept are near its anchor, so one map represents all images."""
        _, height, width, _ = self.maps[0].shape
        x, y = (concepts.leaves[..., :2] + concepts.anchors[:, None] + 1).unbind(-1)
        cells = y * (width + 2) + x
        steps = torch.arange(-1, 2, device=cells.device)
        neighbors = cells[..., None] + (steps[:, None] * (width + 2) + steps).flatten()
        return cells, neighbors.flatten(1), (height + 2) * (width + 2)


SearchSpace = UnalignedSpace | AlignedSpace


def get_level_geometry(space: SearchSpace | type[SearchSpace], level: int) -> LevelGeometry:
    return space.geometries[min(level, len(space.geometries)) - 1]
