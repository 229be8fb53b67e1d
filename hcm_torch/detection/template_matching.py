"""Pose proposals: FFT correlation of one whitened template at every position, scale, angle and mirror image."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.config.settings import SearchSettings
from hcm_torch.features.interface import FeatureExtractor
from hcm_torch.features.pyramid import PyramidLayout
from hcm_torch.features.rotation import FeatureRotations
from hcm_torch.features.whitening import BackgroundStatistics
from hcm_torch.ops.batch import TensorBatch, concatenate_chunks, gather_batched, split_for_cache
from hcm_torch.ops.filters import dilate_maps
from hcm_torch.ops.nms import select_first_kept, suppress_non_maxima
from hcm_torch.ops.transfer import get_constant, upload_array
from hcm_torch.ops.transforms import get_scale, make_similarity

MIN_VALID_SCORE = -1e2  # Positions outside the image, and non-maxima, score less.


@dataclass(frozen=True)
class TemplateSearchConfig:
    """Constants of the template search. Scores are in standard deviations of the background's correlation."""

    object_size: float = 84.0  # square root of the area of the object's box, in model pixels
    frame_margin: float = 0.22  # around the object's box in the model's frame, in object sizes
    size_penalty: float = 2.0  # per unit of log size below `size_penalty_limit`
    size_penalty_limit: float = 0.6  # object size over the image's longer side
    mirror_penalty: float = 0.9
    rotation_penalty: float = 0.3  # of any angle but 0, unless all angles are searched
    rotation_step_degrees: float = 15.0
    pose_nms_distance: float = 0.15  # in object sizes
    pixels_per_cell: float = 4.65  # of the edgelets in detection's primary search; learning uses the features' own


@dataclass(frozen=True)
class RotationGrid(TensorBatch):
    """The angles and mirror images that are searched."""

    angles: Tensor  # [rotation] radians
    mirrored: Tensor  # [rotation] bool
    log_prior: Tensor  # [rotation] favors the orientation of most training images

    @classmethod
    def from_search(
        cls, search: SearchSettings, step_degrees: float, config: TemplateSearchConfig, device: torch.device
    ) -> "RotationGrid":
        """Return a grid that is within `step_degrees` / 2 of every angle within `search.rotation`."""
        step_count = math.ceil(min(search.rotation, 180) / step_degrees - 0.5)
        degrees = sorted({(k * step_degrees + 180) % 360 - 180 for k in range(-step_count, step_count + 1)}, key=abs)
        mirror_flags = [False, True] if search.mirror else [False]
        angles = upload_array(np.array(degrees * len(mirror_flags), np.float32), device).deg2rad()
        mirrored = upload_array(np.repeat(mirror_flags, len(degrees)), device)
        rotation_penalty = config.rotation_penalty * (search.rotation < 90)
        return cls(angles, mirrored, -rotation_penalty * (angles != 0) - config.mirror_penalty * mirrored)

    def make_operators(self, channel_count: int, side: int, orientation_count: int) -> FeatureRotations:
        """Return the operators that rotate maps [n, channel_count, side, side] to each of these orientations."""
        return FeatureRotations.from_angles(self.angles, self.mirrored, channel_count, side, orientation_count)

    def invert_rotations(self) -> "RotationGrid":
        return RotationGrid(torch.where(self.mirrored, self.angles, -self.angles), self.mirrored, self.log_prior)


@dataclass(frozen=True)
class Proposals(TensorBatch):
    """Scored poses of the model's frame."""

    poses: Tensor  # [image, k, 2, 3]
    scores: Tensor  # [image, k]


def compute_size_log_prior(cell_widths: Tensor, cell_size: float, config: TemplateSearchConfig) -> Tensor:
    """Penalize small scales, which have more positions for a false match.

    `cell_widths` are in image coordinates, and `cell_size` is the width of a cell in model pixels.
    """
    relative_size = cell_widths * config.object_size / cell_size
    return config.size_penalty * relative_size.clamp_max(config.size_penalty_limit).log()


def compute_pose_distances(first: Tensor, second: Tensor, object_size: float) -> Tensor:
    """Return the distances [..., i, j], in object sizes, between poses [..., i, 2, 3] and [..., j, 2, 3]."""
    weights = get_constant((object_size / 3, object_size / 3, 1.0), first.device)
    distances = torch.cdist((first * weights).flatten(-2), (second * weights).flatten(-2))
    return distances / (get_scale(first)[..., :, None] * get_scale(second)[..., None, :]).sqrt() / object_size


@lru_cache(maxsize=64)
def _get_fourier_basis(side: int, length: int, device: torch.device) -> Tensor:
    """Return [side, length]: the conjugate spectrum of each tap of a centered kernel, in a signal of `length`."""
    phases = np.outer(np.arange(side) - side // 2, np.arange(length)) * (2 * np.pi / length)
    return upload_array(np.exp(1j * phases).astype(np.complex64), device)


def _penalize_non_maxima(maps: Tensor) -> Tensor:
    """Return `maps` [image, ..., H, W], far below `MIN_VALID_SCORE` in each cell that has a higher neighbor."""
    chunks = (maps[chunk] for chunk in split_for_cache(len(maps), maps[0].numel(), maps.device))
    return concatenate_chunks([chunk.sub(dilate_maps(chunk).gt_(chunk), alpha=1e4) for chunk in chunks])


class TemplateMatcher:
    """Correlates templates with image pyramids of one layout."""

    def __init__(
        self,
        features: FeatureExtractor,
        background: BackgroundStatistics,
        layout: PyramidLayout,
        search: SearchSettings,
        config: TemplateSearchConfig,
    ) -> None:
        self.features = features
        self.background = background
        self.layout = layout
        self.config = config
        self.mirror_count = 2 if search.mirror else 1
        self.rotations = RotationGrid.from_search(search, config.rotation_step_degrees, config, background.mean.device)
        self.size_log_prior = compute_size_log_prior(layout.cell_geometry[..., 2], features.pyramid.cell_size, config)
        self._rotation_operators: dict[int, FeatureRotations] = {}  # by the side of the maps

    def compute_template_spectra(self, templates: Tensor) -> Tensor:
        """Return matched filters [n, rotation, channel, H, W / 2 + 1] for `templates` [n, channel, h, w].

        The templates have odd sides and the background's mean subtracted. A filter is the LDA direction, scaled so
        that the background's correlation has unit variance. A channel that is not whitened is its own filter.
        """
        height, width = templates.shape[-2:]
        side = max(height, width) + 2
        square = F.pad(templates, ((side - width) // 2,) * 2 + ((side - height) // 2,) * 2)
        if side not in self._rotation_operators:
            orientation_count = self.features.orientation_count
            self._rotation_operators[side] = self.rotations.make_operators(square.shape[1], side, orientation_count)
        rotated = self._rotation_operators[side].rotate_maps(square)
        whitened = self.background.whiten_cells(rotated)
        norms = whitened.square().sum((-3, -2, -1), keepdim=True).sqrt().clamp_min(1e-6)
        kernels = self.background.whiten_cells(whitened / norms)
        kernels = torch.cat([kernels, rotated[:, :, self.background.whitened_count :]], 2)
        # Two products with the Fourier basis are much less work than the FFT of a padded kernel.
        rows, columns = (_get_fourier_basis(side, length, kernels.device) for length in self.layout.size)
        columns = torch.view_as_real(columns[:, : self.layout.size[1] // 2 + 1]).flatten(1)
        return rows.T @ torch.view_as_complex((kernels @ columns).unflatten(-1, (-1, 2)))

    def compute_score_maps(self, cells: Tensor, valid_mask: Tensor, spectra: Tensor) -> Tensor:
        """Return the template scores [image, rotation, H, W], with the priors on size and rotation.

        `cells` [image, channel, H, W] are pyramids with the background's mean subtracted, `valid_mask` is
        [image, H, W], and `spectra` holds the filters of one template for each image or for all.
        """
        spectra = spectra.expand(len(cells), -1, -1, -1, -1)
        chunks = []
        for chunk in split_for_cache(len(cells), spectra.shape[1] * valid_mask[0].numel(), cells.device):
            factors = zip(torch.fft.rfft2(cells[chunk, None]).unbind(2), spectra[chunk].unbind(2), strict=True)
            product = torch.mul(*next(factors))
            for pair in factors:
                product.addcmul_(*pair)
            maps = torch.fft.irfft2(product, s=cells.shape[-2:])
            maps += torch.where(valid_mask[chunk], self.size_log_prior, -1e3)[:, None]
            chunks.append(maps.add_(self.rotations.log_prior[:, None, None]))
        return concatenate_chunks(chunks)

    def _make_poses(self, rotation_indices: Tensor, cell_indices: Tensor) -> Tensor:
        rotations = self.rotations[rotation_indices]
        geometry = self.layout.cell_geometry.flatten(0, 1)[cell_indices]
        scales = geometry[..., 2] / self.features.pyramid.cell_size
        return make_similarity(geometry[..., :2], rotations.angles, scales, rotations.mirrored)

    def select_poses(self, maps: Tensor, count: int) -> Proposals:
        """Return the best `count` distinct poses in each of the score `maps`, best first."""
        scores, indices = _penalize_non_maxima(maps).flatten(1).topk(8 * count)
        cell_count = maps[0, 0].numel()
        poses = self._make_poses(indices // cell_count, indices % cell_count)
        conflicts = compute_pose_distances(poses, poses, self.config.object_size) < self.config.pose_nms_distance
        kept = select_first_kept(suppress_non_maxima(conflicts, scores > MIN_VALID_SCORE, iteration_count=3), count)
        return Proposals(gather_batched(poses, kept), gather_batched(scores, kept))

    def find_peaks(self, maps: Tensor, max_count: int) -> Proposals:
        """Return the highest local maxima of each of the score `maps`, best first, without the prior on size.

        A cell keeps one angle for the template and one for its mirror image, so that an object has few peaks.
        """
        by_mirroring = maps.unflatten(1, (self.mirror_count, -1))
        best = by_mirroring.amax(2)
        peaks = _penalize_non_maxima(best).sub_(self.size_log_prior).flatten(1)
        scores, indices = peaks.topk(min(max_count, peaks.shape[1]))
        scores = scores.masked_fill(scores < MIN_VALID_SCORE, -torch.inf)
        cell_count = maps[0, 0].numel()
        sides = indices // cell_count
        cell_indices = indices % cell_count
        rows = torch.arange(len(maps), device=maps.device)[:, None]
        angle_indices = by_mirroring.flatten(3)[rows, sides, :, cell_indices].argmax(-1)
        return Proposals(self._make_poses(sides * by_mirroring.shape[2] + angle_indices, cell_indices), scores)

    def propose_poses(self, cells: Tensor, valid_mask: Tensor, spectra: Tensor, count: int) -> Proposals:
        """Return `select_poses` of `compute_score_maps`."""
        return self.select_poses(self.compute_score_maps(cells, valid_mask, spectra), count)
