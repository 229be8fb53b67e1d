"""The template search of a batch at all scales: which poses are worth parsing."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from hcm_torch.config.settings import SearchSettings
from hcm_torch.detection.parameters import ModelParameters
from hcm_torch.detection.search_batch import SearchBatch
from hcm_torch.detection.template_matching import (
    MIN_VALID_SCORE,
    Proposals,
    TemplateMatcher,
    compute_pose_distances,
    compute_size_log_prior,
)
from hcm_torch.detection.windows import LEVEL_RATIO, MIN_PRIMARY_LENGTH, TILE_LEVEL_COUNT, Tile
from hcm_torch.features.image_batch import ImageBatch
from hcm_torch.features.pyramid import PyramidConfig, make_pyramid_layout
from hcm_torch.ops.batch import gather_batched, split_evenly
from hcm_torch.ops.nms import select_first_kept, suppress_non_maxima
from hcm_torch.ops.transfer import download_tensors, upload_array
from hcm_torch.ops.transforms import compose_transforms, get_scale, invert_similarity, sample_maps, transform_points

MAX_PEAK_COUNT = 1024  # in one image or tile, which holds about 100 objects with a few peaks each
TILE_PIXELS_PER_CELL = 4.65  # The middle level of a tile then samples it at about its own resolution.
MAX_CELL_COUNT = 46.7  # along an image, above which the finest primary levels pool the edgelets of the next ones
MAX_TEMPLATE_DEFICIT = 1.75  # to a better pose of the same instance, which the other scores can still make up
CORE_MARGIN = 0.15  # object lengths outside a tile's core, within which the tile still keeps a peak
GROUP_SIZE = 2  # poses that are parsed for each further candidate
GROUP_RADIUS = 0.25  # object sizes between the centers of poses in one group
GROUP_SCALE_RATIO = 1.3
PEAKS_PER_REQUESTED_INSTANCE = 12  # kept whatever their scores, if `search.count` is set
MIN_INSIDE_PROBABILITY = 0.25  # of an instance's shape prior, at the center of a peak that lies on it
MAX_PEAK_PAIRS = 1 << 24  # compared at once
PEAKS_PER_INSTANCE = 6  # that are typically above the minimum score
CROWD_SCORE_OFFSET = 0.35  # by which the minimum score of a peak falls per unit of an image's log instance count
MAX_CROWD_SCORE_OFFSET = 1.0
CROWD_SCALE_RATIO = 1.6  # within which instances have about the same size


@dataclass(frozen=True)
class PoseGroups:
    """Groups of poses at about one position and scale, ordered by window, on the host."""

    rows: np.ndarray  # [group] the image's index in the batch
    poses: np.ndarray  # [group, GROUP_SIZE, 2, 3] best first
    scores: np.ndarray  # [group, GROUP_SIZE] template scores; -inf where the group has fewer poses


def _get_object_length(model: ModelParameters) -> float:
    """Return the longer side of the object's box in model pixels."""
    config = model.template.config
    return max(model.frame) - 2 * config.frame_margin * config.object_size


class _PyramidSearch:
    """A component's template, matched at a range of object lengths in a pyramid that covers it for all components."""

    def __init__(
        self,
        model: ModelParameters,
        components: Sequence[ModelParameters],
        search: SearchSettings,
        lengths: tuple[float, float],
        pyramid: PyramidConfig,
        reference_pixels_per_cell: float,
    ) -> None:
        """`lengths` bound the object's length in image coordinates. `pyramid` replaces that of the model's features.

        Every level gets the contrast that it would have at `reference_pixels_per_cell`.
        """
        template = model.template
        features = replace(model.features, pyramid=pyramid)
        cell_size = pyramid.cell_size
        cell_counts = [_get_object_length(component) / cell_size for component in components]
        layout = make_pyramid_layout(max(cell_counts) / lengths[0], min(cell_counts) / lengths[1], model.device)
        cell_lengths = layout.cell_geometry[..., 2] * (_get_object_length(model) / cell_size)
        tolerance = math.sqrt(LEVEL_RATIO)
        is_in_range = (cell_lengths * tolerance > lengths[0]) & (cell_lengths < lengths[1] * tolerance)
        self.is_shared = len(components) > 1
        self.is_in_range = is_in_range | (not self.is_shared)
        self.gains = layout.compute_contrast_gains(pyramid, MAX_CELL_COUNT, reference_pixels_per_cell)
        self.matcher = TemplateMatcher(features, template.background, layout, search, template.config)
        self.spectra = self.matcher.compute_template_spectra(template.cells)

    def compute_score_maps(self, batch: SearchBatch, key: Hashable, get_images: Callable[[], ImageBatch]) -> Tensor:
        """Search the windows of `batch` that `key` identifies. `get_images` is called unless their pyramids exist."""
        matcher = self.matcher
        key = (key, matcher.layout.levels)
        pyramids = batch.pyramids if self.is_shared else {}
        if key not in pyramids:
            images = get_images()
            valid_mask = matcher.layout.compute_valid_mask(images)
            cells = matcher.features.compute_pyramid(images, matcher.layout, MAX_CELL_COUNT)
            cells.sub_(matcher.background.mean).mul_(valid_mask[:, None])
            cells[:, : matcher.features.orientation_count].mul_(self.gains)
            pyramids[key] = cells, valid_mask
        cells, valid_mask = pyramids[key]
        return matcher.compute_score_maps(cells, valid_mask & self.is_in_range, self.spectra)


class CandidateSearch:
    """The primary search covers large objects in the whole image; tiles cover the smaller ones."""

    def __init__(
        self,
        model: ModelParameters,
        components: Sequence[ModelParameters],
        search: SearchSettings,
        min_peak_score: float,
    ) -> None:
        """`model` is one of the `components` that share the pyramids.

        `min_peak_score` is the template score, without the prior on size, from which a peak is a candidate.
        """
        self.model = model
        self.components = components
        self.search = search
        self.min_peak_score = min_peak_score * model.features.peak_score_ratio
        self.config = model.template.config
        self.object_length = _get_object_length(model)
        lengths = (max(search.smallest or 0, MIN_PRIMARY_LENGTH), max(search.max_object_size, MIN_PRIMARY_LENGTH))
        pyramid = replace(model.features.pyramid, pixels_per_cell=self.config.pixels_per_cell)
        self.primary = _PyramidSearch(
            model, components, search, lengths, pyramid, model.features.pyramid.pixels_per_cell
        )
        self._tile_pyramid = replace(pyramid, pixels_per_cell=TILE_PIXELS_PER_CELL, shared_level_count=TILE_LEVEL_COUNT)
        self._tile_searches: dict[int, _PyramidSearch] = {}  # by `Tile.level_count`

    def _get_tile_search(self, level_count: int) -> _PyramidSearch:
        if level_count not in self._tile_searches:
            lengths = (MIN_PRIMARY_LENGTH / LEVEL_RATIO**level_count, MIN_PRIMARY_LENGTH / LEVEL_RATIO)
            # The tiles keep their higher contrast, because a small instance has less detail than a training image.
            self._tile_searches[level_count] = _PyramidSearch(
                self.model, self.components, self.search, lengths, self._tile_pyramid, TILE_PIXELS_PER_CELL
            )
        return self._tile_searches[level_count]

    def _compute_size_log_prior(self, scales: Tensor) -> Tensor:
        """Return the template score's prior on `scales`. It stops falling below the primary search's range."""
        return compute_size_log_prior(scales.clamp_min(MIN_PRIMARY_LENGTH / self.object_length), 1.0, self.config)

    def _find_near_poses(self, poses: Tensor) -> Tensor:
        """Return [image, i, j]: whether pose j of `poses` [image, k, 2, 3] is centered within the object at pose i."""
        centers = poses[..., 2]
        distances = (centers[:, :, None] - centers[:, None]).norm(dim=-1)
        return distances < self.config.object_size / 2 * get_scale(poses)[..., None]

    def compute_crowd_log_prior(self, proposals: Proposals, is_probable: Tensor) -> Tensor:
        """Return the term [image, k] of the template score for the other instances of about each proposal's size.

        The prior on size spreads one instance over all positions. With n others among the sorted `proposals` that
        `is_probable` [image, k], each position is n times as probable, up to the prior of the largest objects.
        """
        scales = get_scale(proposals.poses)
        is_near = self._find_near_poses(proposals.poses)
        is_instance = suppress_non_maxima(is_near, is_probable, iteration_count=2)
        is_similar = (scales[..., None] / scales[:, None]).log().abs() < math.log(CROWD_SCALE_RATIO)
        other_counts = (is_instance[..., None] & is_similar & ~is_near).sum(1)
        max_log_prior = self.config.size_penalty * math.log(self.config.size_penalty_limit)
        return torch.minimum(other_counts.clamp_min(1).log(), max_log_prior - self._compute_size_log_prior(scales))

    def _is_too_large(self, poses: Tensor) -> Tensor:
        return get_scale(poses) * self.object_length > self.search.max_object_size * LEVEL_RATIO**0.75

    def search_images(self, batch: SearchBatch, count: int) -> tuple[Proposals, Proposals]:
        """Return the best `count` poses [image, count] and the peaks [image, n] of the primary search.

        A pose scores -inf if it cannot win against a much better one of the same instance.
        """
        maps = self.primary.compute_score_maps(batch, "primary", lambda: batch.images)
        best = self.primary.matcher.select_poses(maps, count)
        is_invalid = (best.scores < MIN_VALID_SCORE) | self._is_too_large(best.poses)
        scores = best.scores.masked_fill(is_invalid, -torch.inf)
        max_deficit = math.inf if self.model.scoring.objectness_weight else MAX_TEMPLATE_DEFICIT
        is_outscored = self._find_near_poses(best.poses) & (scores[..., None] > scores[:, None] + max_deficit)
        best = Proposals(best.poses, scores.masked_fill(is_outscored.any(1), -torch.inf))
        return best, self.primary.matcher.find_peaks(maps, MAX_PEAK_COUNT)

    def _prepare_tiles(self, batch: SearchBatch, tiles: list[tuple[int, Tile]]) -> ImageBatch:
        """Return the images of `tiles`, each with its image index. Tiles that are whole images must come first."""
        device = self.model.device
        whole_rows = [row for row, tile in tiles if tile.window.image is batch.sources[row].resized]
        parts = batch.images.slice_rows(np.array(whole_rows))
        if crops := [tile.window.image for _, tile in tiles[len(whole_rows) :]]:
            parts.append(self.model.features.prepare_images(crops, device))
        return ImageBatch.cat(parts)

    def _search_tile_chunk(self, batch: SearchBatch, key: Hashable, tiles: list[tuple[int, Tile]]) -> Proposals:
        """Return the peaks [tile, n] in the cores of `tiles`, which have one level count."""
        search = self._get_tile_search(tiles[0][1].level_count)
        maps = search.compute_score_maps(batch, key, partial(self._prepare_tiles, batch, tiles))
        peaks = search.matcher.find_peaks(maps, MAX_PEAK_COUNT)
        table = [(*tile.window.to_image.flat, *tile.core, batch.sources[row].min_length) for row, tile in tiles]
        to_image, low, high, min_lengths = upload_array(np.array(table, np.float32), maps.device).split((6, 2, 2, 1), 1)
        poses = compose_transforms(to_image.view(-1, 1, 2, 3), peaks.poses)
        lengths = get_scale(poses) * self.object_length
        outside = torch.maximum(low[:, None] - poses[..., 2], poses[..., 2] - high[:, None]).amax(-1)
        is_kept = (outside < CORE_MARGIN * lengths) & (lengths * math.sqrt(LEVEL_RATIO) > min_lengths)
        return Proposals(poses, peaks.scores.masked_fill(~is_kept, -torch.inf))

    def _search_tiles(self, batch: SearchBatch) -> tuple[list[int], list[Proposals]]:
        """Return the image index of each tile, and chunks of the peaks [tile, n] in the tiles' cores."""
        tiles = [(row, tile) for row, source in enumerate(batch.sources) for tile in source.tiles]
        tiles.sort(
            key=lambda entry: (entry[1].level_count, entry[1].window.image is not batch.sources[entry[0]].resized)
        )
        chunks = []
        for level_count, entries in groupby(tiles, key=lambda entry: entry[1].level_count):
            group = list(entries)
            for chunk in split_evenly(len(group), batch.chunk_size):
                chunks.append(self._search_tile_chunk(batch, (level_count, chunk.start), group[chunk]))
        return [row for row, _ in tiles], chunks

    def find_further_candidates(
        self, batch: SearchBatch, primary_peaks: Proposals, best: Proposals, parsed: Proposals
    ) -> PoseGroups | None:
        """Return the strong peaks of all windows, except those that the `best` poses [image, k] account for.

        Those are the peaks close to one of `best`, and the peaks on one that is certain to be detected by its score in
        `parsed`. In an image with many other strong peaks, any peak is more probably an instance, so weaker ones count
        as strong.
        """
        is_certain = parsed.scores > self.model.calibration.score_threshold
        tile_rows, tile_peaks = self._search_tiles(batch)
        rows = np.array([*range(len(batch)), *tile_rows])
        peaks = Proposals.cat([primary_peaks, *tile_peaks])
        scores = peaks.scores.masked_fill(self._is_too_large(peaks.poses), -torch.inf)
        window_rows = upload_array(rows, scores.device)
        is_new = ~self._find_explained_poses(peaks.poses, best[window_rows], is_certain[window_rows])
        strong_counts = window_rows.new_zeros(len(batch))
        strong_counts.index_add_(0, window_rows, (is_new & (scores > self.min_peak_score)).sum(1))
        offsets = (CROWD_SCORE_OFFSET * (strong_counts / PEAKS_PER_INSTANCE).log()).clamp(0, MAX_CROWD_SCORE_OFFSET)
        is_strong = scores > self.min_peak_score - offsets[window_rows, None]
        count = self.search.count
        if count and (count > 1 or self.search.max_object_size < MIN_PRIMARY_LENGTH):
            is_valid = scores > MIN_VALID_SCORE
            is_strong |= is_valid & (is_valid.cumsum(1) <= PEAKS_PER_REQUESTED_INSTANCE * count)
        is_strong &= is_new
        if not (peak_count := int(is_strong.sum(1).max())):
            return None
        order = select_first_kept(is_strong, peak_count)
        poses = gather_batched(peaks.poses, order)
        scores = gather_batched(scores.masked_fill(~is_strong, -torch.inf), order)
        peaks = Proposals(poses, scores + self._compute_size_log_prior(get_scale(poses)))
        chunks = split_evenly(len(peaks), max(1, MAX_PEAK_PAIRS // peak_count**2))
        groups = Proposals.cat([self._group_peaks(peaks[chunk]) for chunk in chunks])
        group_poses, group_scores = download_tensors(groups.poses, groups.scores)
        windows, leaders = np.isfinite(group_scores[..., 0]).nonzero()
        if not len(windows):
            return None
        return PoseGroups(rows[windows], group_poses[windows, leaders], group_scores[windows, leaders])

    def _find_explained_poses(self, poses: Tensor, best: Proposals, is_certain: Tensor) -> Tensor:
        """Return [window, n]: whether each of `poses` repeats one of `best` [window, k], or lies on a certain one."""
        is_close = compute_pose_distances(best.poses, poses, self.config.object_size) < self.config.pose_nms_distance
        centers = transform_points(invert_similarity(best.poses), poses[:, None, :, :, 2])
        shape_prior = self.model.segmentation.shape_prior.expand(len(poses), -1, -1, -1)
        is_inside = sample_maps(shape_prior, centers)[:, 0] > MIN_INSIDE_PROBABILITY
        return ((is_close & best.scores.isfinite()[..., None]) | (is_inside & is_certain[..., None])).any(1)

    def _group_peaks(self, peaks: Proposals) -> Proposals:
        """Return [window, n, GROUP_SIZE]: each of `peaks` that is a local maximum, and its best distinct neighbors."""
        object_size = self.config.object_size
        poses = peaks.poses
        is_duplicate = compute_pose_distances(poses, poses, object_size) < self.config.pose_nms_distance
        is_distinct = suppress_non_maxima(is_duplicate, peaks.scores.isfinite(), iteration_count=3)
        scales = get_scale(poses)
        is_near = (poses[:, :, None, :, 2] - poses[:, None, :, :, 2]).norm(dim=-1) < (
            GROUP_RADIUS * object_size * scales[..., None]
        )
        is_near &= (scales[..., None] / scales[:, None]).log().abs() < math.log(GROUP_SCALE_RATIO)
        is_leader = suppress_non_maxima(is_near, is_distinct, iteration_count=3)
        is_member = is_near.triu() & is_leader[..., None] & is_distinct[:, None]
        members = select_first_kept(is_member, GROUP_SIZE)  # The peaks are sorted, so a leader comes first.
        is_valid = is_member.gather(2, members)
        members = torch.where(is_valid, members, members[..., :1])
        groups = peaks.map(lambda values: gather_batched(values, members.flatten(1)).unflatten(1, members.shape[1:]))
        return Proposals(groups.poses, groups.scores.masked_fill(~is_valid, -torch.inf))
