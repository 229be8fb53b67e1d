"""Detection in a batch of images: propose poses, parse them, segment the best, and apply the threshold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from hcm_torch.config.settings import SearchSettings
from hcm_torch.detection.candidate_search import CandidateSearch, PoseGroups
from hcm_torch.detection.completion import favor_covering_poses
from hcm_torch.detection.instance_segmentation import SegmentedInstances, segment_instances
from hcm_torch.detection.instance_selection import OVERLAP_GRID, select_for_segmentation, suppress_duplicates
from hcm_torch.detection.parameters import ModelParameters
from hcm_torch.detection.scoring import score_proposals
from hcm_torch.detection.search_batch import SearchBatch, iterate_views
from hcm_torch.detection.template_matching import Proposals
from hcm_torch.detection.windows import SearchImage
from hcm_torch.ops.batch import TensorBatch, gather_batched, select_top_k
from hcm_torch.ops.filters import resize_maps
from hcm_torch.ops.transfer import download_tensors, get_constant, upload_array
from hcm_torch.ops.transforms import compose_transforms, invert_similarity
from hcm_torch.segmentation.holes import fill_holes
from hcm_torch.segmentation.segmenter import Segmenter
from hcm_torch.segmentation.solver_pool import GraphCutSolver

DEFAULT_CHUNK_SIZE = 4
MIN_PEAK_SCORE_RATIO = 0.75  # to which a low `search.threshold` can reduce the minimum score of a template's peak
PADDING_POSE = ((1.0, 0.0, 1e6), (0.0, 1.0, 1e6))  # far from every image, so that it overlaps no instance
MIN_TEMPLATE_SCORE = 3.6  # background standard deviations, below which clutter has too many peaks
PEAK_OFFSET_RATIO = 0.3  # of the size penalty, from `Calibration.min_template_score` to that bound without the prior
PROBABLE_MASK_SCORE_RATIO = 0.67  # of `max_mask_score`, which nearly every true instance reaches


@dataclass(frozen=True)
class DetectionBatch(TensorBatch):
    """Detections, ordered by image and then by descending score."""

    image_indices: Tensor  # [detection]
    raw_scores: Tensor  # [detection]
    instances: SegmentedInstances


@dataclass(frozen=True)
class DetectorOutput:
    """The detections of a batch, and a summary of each image on the host."""

    detections: DetectionBatch | None  # None if there are none
    counts: np.ndarray  # [image] of the detections
    is_truncated: np.ndarray  # [image] whether `search.max_detections` dropped instances above the threshold
    best_scores: np.ndarray  # [image] the calibrated score of the best instance, reported or not; NaN without any


def _sort_proposals(proposals: Proposals) -> Proposals:
    order = select_top_k(proposals.scores, proposals.scores.shape[1])
    return proposals.map(lambda values: gather_batched(values, order))


def _scatter_to_rows(values: Tensor, positions: Tensor, shape: tuple[int, int], fill_value: Tensor | float) -> Tensor:
    """Return [*shape, ...] with `values` [n, ...] at the flat `positions` [n], and `fill_value` elsewhere."""
    padded = values.new_zeros(shape[0] * shape[1], *values.shape[1:]) + fill_value
    return padded.index_copy_(0, positions, values).unflatten(0, shape)


def _lay_out_rows(rows: np.ndarray, row_count: int) -> tuple[np.ndarray, tuple[int, int]]:
    """Return a flat position [n] for each item in its row of `rows` [n], and the smallest table that holds them."""
    counts = np.bincount(rows, minlength=row_count)
    order = np.argsort(rows, kind="stable")
    columns = np.empty_like(rows)
    columns[order] = np.arange(len(rows)) - np.repeat(counts.cumsum() - counts, counts)
    return rows * counts.max() + columns, (row_count, int(counts.max()))


class Detector:
    """One component with the filters and tables that one `SearchSettings` needs."""

    def __init__(
        self, parameters: ModelParameters, search: SearchSettings, components: Sequence[ModelParameters] = ()
    ) -> None:
        """`components` are all that search the same batches, including `parameters`."""
        parameters.features.verify_weights()
        self.parameters = parameters
        self.search = search
        self.segmenter = Segmenter(parameters.segmentation)
        self.host_shape_prior = parameters.segmentation.shape_prior[0, 0].cpu().numpy()
        calibration = parameters.calibration
        log_odds = math.log(max(search.threshold, 1e-9) / max(1 - search.threshold, 1e-9))
        threshold = calibration.score_threshold + calibration.score_scale * log_odds
        self.min_raw_score = -math.inf if search.count else threshold
        peak_score_ratio = min(max(threshold / calibration.score_threshold, MIN_PEAK_SCORE_RATIO), 1)
        min_peak_score = peak_score_ratio * (
            max(calibration.min_template_score, MIN_TEMPLATE_SCORE)
            + PEAK_OFFSET_RATIO * parameters.template.config.size_penalty
        )
        self.candidate_search = CandidateSearch(parameters, components or [parameters], search, min_peak_score)

    def prepare_images(self, sources: Sequence[SearchImage], chunk_size: int = DEFAULT_CHUNK_SIZE) -> SearchBatch:
        return SearchBatch.from_sources(sources, self.parameters.features, self.parameters.device, chunk_size)

    def compute_log_odds(self, raw_scores: Tensor) -> Tensor:
        """Map `raw_scores` to log-odds, which are comparable between components."""
        calibration = self.parameters.calibration
        return (raw_scores - calibration.score_threshold) / calibration.score_scale

    def calibrate_scores(self, raw_scores: Tensor) -> Tensor:
        """Map `raw_scores` to [0, 1]."""
        return torch.sigmoid(self.compute_log_odds(raw_scores))

    def match_template(self, batch: SearchBatch) -> tuple[Proposals, Proposals]:
        """Return each image's best matches [image, k] and its peaks [image, n], for `parse_matches`."""
        count = self.parameters.scoring.poses_per_round * (2 if self.search.rotation > 90 else 1)
        return self.candidate_search.search_images(batch, count)

    def propose_instances(self, batch: SearchBatch) -> Proposals:
        """Return parsed poses [image, k], best first: each image's best matches, and every further strong match."""
        return self.parse_matches(batch, *self.match_template(batch), np.ones(len(batch), bool))

    def parse_matches(
        self, batch: SearchBatch, matches: Proposals, peaks: Proposals, is_parsed: np.ndarray
    ) -> Proposals:
        """Return `propose_instances`. In an image that is not `is_parsed` [image], only strong peaks are parsed."""
        parameters = self.parameters
        if is_parsed.all():
            parsed = score_proposals(batch.images, matches, parameters)
        else:
            parsed = Proposals(matches.poses.clone(), torch.full_like(matches.scores, -torch.inf))
            if is_parsed.any():
                rows = upload_array(np.flatnonzero(is_parsed), parameters.device)
                selected = score_proposals(batch.images[rows], matches[rows], parameters)
                parsed.poses.index_copy_(0, rows, selected.poses)
                parsed.scores.index_copy_(0, rows, selected.scores)
            matches = Proposals(matches.poses, matches.scores.masked_fill(~parsed.scores.isfinite(), -torch.inf))
        groups = self.candidate_search.find_further_candidates(batch, peaks, matches, parsed)
        if groups is not None:
            further = self._parse_groups(batch, groups)
            parsed = Proposals(
                torch.cat([parsed.poses, further.poses], 1), torch.cat([parsed.scores, further.scores], 1)
            )
        if parameters.scoring.objectness_weight:
            parsed = favor_covering_poses(batch.images, parsed, parameters)
        parsed = _sort_proposals(parsed)
        probable_mask_score = PROBABLE_MASK_SCORE_RATIO * parameters.scoring.max_mask_score
        is_probable = parsed.scores + probable_mask_score > parameters.calibration.score_threshold
        log_prior = self.candidate_search.compute_crowd_log_prior(parsed, is_probable)
        return _sort_proposals(Proposals(parsed.poses, parsed.scores + parameters.scoring.template_weight * log_prior))

    def _parse_groups(self, batch: SearchBatch, groups: PoseGroups) -> Proposals:
        """Return the parsed poses of `groups` by image [image, k], padded with scores of -inf."""
        device = self.parameters.device
        chunks = []
        rows = []
        for views in iterate_views(batch, groups.rows, groups.poses[:, 0], self.parameters, 4 * batch.chunk_size):
            to_image = views.to_image[:, None]
            poses = compose_transforms(invert_similarity(to_image), upload_array(groups.poses[views.indices], device))
            matches = Proposals(poses, upload_array(groups.scores[views.indices], device))
            parsed = score_proposals(views.images, matches, self.parameters)
            chunks.append(Proposals(compose_transforms(to_image, parsed.poses), parsed.scores))
            rows.append(groups.rows[views.indices])
        parsed = Proposals.cat(chunks)
        flat_positions, shape = _lay_out_rows(np.concatenate(rows), len(batch))
        positions = upload_array(flat_positions, device)
        return Proposals(
            _scatter_to_rows(parsed.poses, positions, shape, get_constant(PADDING_POSE, device)).flatten(1, 2),
            _scatter_to_rows(parsed.scores, positions, shape, -torch.inf).flatten(1, 2),
        )

    def _segment_poses(
        self, batch: SearchBatch, rows: np.ndarray, poses: np.ndarray, solver: GraphCutSolver
    ) -> tuple[SegmentedInstances, np.ndarray]:
        """Segment `poses` [n, 2, 3] in the images `rows` [n]. Returns the instances and their poses' indices."""
        segmentation = self.parameters.segmentation
        min_filled_prior = segmentation.config.min_filled_prior
        chunks = []
        indices = []
        for views in iterate_views(batch, rows, poses, self.parameters, 2 * batch.chunk_size):
            image_poses = upload_array(poses[views.indices], self.parameters.device)
            view_poses = compose_transforms(invert_similarity(views.to_image), image_poses)
            instances = segment_instances(
                views.images,
                view_poses,
                self.parameters,
                self.segmenter,
                solver,
                with_cues=self.parameters.verifier is not None,
            )
            if min_filled_prior < 1 and not self.parameters.scoring.objectness_weight:
                filled = fill_holes(instances.output_masks, segmentation.shape_prior, min_filled_prior)
                instances = replace(instances, output_masks=filled)
            chunks.append(replace(instances, poses=compose_transforms(views.to_image, instances.poses)))
            indices.append(views.indices)
        return SegmentedInstances.cat(chunks), np.concatenate(indices)

    def detect_instances(
        self, batch: SearchBatch, solver: GraphCutSolver, proposals: Proposals | None = None
    ) -> DetectorOutput:
        """Return the instances above the threshold, or the best `search.count` of each image.

        `proposals` defaults to `propose_instances(batch)`. Each image's best proposal is segmented whatever its score.
        """
        parameters = self.parameters
        search = self.search
        device = parameters.device
        proposals = self.propose_instances(batch) if proposals is None else proposals
        selected = select_for_segmentation(proposals, self.min_raw_score, search.count, parameters)
        host_poses, host_scores, is_selected = download_tensors(proposals.poses, proposals.scores, selected)
        rows = is_selected.nonzero()[0]
        if not len(rows):
            return DetectorOutput(
                None, np.zeros(len(batch), int), np.zeros(len(batch), bool), np.full(len(batch), np.nan)
            )
        instances, order = self._segment_poses(batch, rows, host_poses[is_selected], solver)
        raw_scores = upload_array(host_scores[is_selected][order], device) + instances.mask_scores
        if parameters.verifier and instances.cues:
            raw_scores += parameters.verifier.compute_scores(instances.cues)
            raw_scores -= parameters.verifier.pose_prior.compute_penalties(instances.poses, search.rotation >= 90)

        flat_positions, shape = _lay_out_rows(rows[order], len(batch))
        positions = upload_array(flat_positions, device)
        scores = _scatter_to_rows(raw_scores, positions, shape, -torch.inf)
        ranking = select_top_k(scores, shape[1])
        indices, poses, masks = (
            gather_batched(_scatter_to_rows(values, positions, shape, fill_value), ranking)
            for values, fill_value in (
                (torch.arange(len(rows), device=device), 0),
                (instances.poses, get_constant(PADDING_POSE, device)),
                (resize_maps(instances.masks, OVERLAP_GRID)[:, 0], 0.0),
            )
        )
        scores = suppress_duplicates(Proposals(poses, gather_batched(scores, ranking)), masks, parameters)
        ranking = select_top_k(scores, shape[1])
        scores = gather_batched(scores, ranking)
        scores[:, 0] += parameters.calibration.first_instance_log_prior
        return self._apply_threshold(scores, gather_batched(indices, ranking), instances)

    def _apply_threshold(self, scores: Tensor, indices: Tensor, instances: SegmentedInstances) -> DetectorOutput:
        """Report those of `instances` at `indices` [image, k] whose sorted raw `scores` [image, k] are high enough."""
        search = self.search
        best_scores = torch.where(scores[:, 0].isfinite(), self.calibrate_scores(scores[:, 0]), torch.nan)
        host_best_scores, is_accepted = download_tensors(best_scores, scores > self.min_raw_score)
        is_reported = is_accepted[:, : search.count or search.max_detections]
        counts = is_reported.sum(1)
        is_truncated = (is_accepted.sum(1) > counts) & (search.count is None)
        if not counts.any():
            return DetectorOutput(None, counts, is_truncated, host_best_scores)
        rows, columns = upload_array(np.stack(is_reported.nonzero()), scores.device)
        detections = DetectionBatch(rows, scores[rows, columns], instances[indices[rows, columns]])
        return DetectorOutput(detections, counts, is_truncated, host_best_scores)
