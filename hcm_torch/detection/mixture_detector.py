"""Detection with all components of a model, which compete for each instance."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hcm_torch.config.settings import SearchSettings
from hcm_torch.detection.detector import DEFAULT_CHUNK_SIZE, DetectionBatch, Detector, DetectorOutput
from hcm_torch.detection.instance_selection import OVERLAP_GRID, compute_mask_overlap
from hcm_torch.detection.mixture import LearnedParameters, pad_to_frame
from hcm_torch.detection.search_batch import SearchBatch
from hcm_torch.detection.windows import SearchImage
from hcm_torch.ops.batch import select_top_k
from hcm_torch.ops.filters import resize_maps
from hcm_torch.ops.nms import suppress_non_maxima
from hcm_torch.ops.transfer import download_tensors, upload_array
from hcm_torch.segmentation.solver_pool import GraphCutSolver

# Standard deviations by which a component's best template score may be below the best component's, and be parsed.
TEMPLATE_SCORE_MARGIN = 1.5


@dataclass(frozen=True)
class MixtureOutput:
    """The detections of a batch by component, and a summary of each image on the host."""

    detections: dict[int, DetectionBatch]  # of the components that have any
    order: np.ndarray  # [detection] sorts the concatenated `detections` by image, then by descending score
    counts: np.ndarray  # [image] of the detections
    is_truncated: np.ndarray  # [image] whether `search.max_detections` dropped instances above the threshold
    best_scores: np.ndarray  # [image] the calibrated score of the best instance of an image without detections, or NaN


class MixtureDetector:
    """A `Detector` for each component. They search the same pyramids."""

    def __init__(self, parameters: LearnedParameters, search: SearchSettings) -> None:
        self.parameters = parameters
        self.search = search
        self.detectors = [Detector(component, search, parameters.components) for component in parameters.components]

    def prepare_images(self, sources: Sequence[SearchImage], chunk_size: int = DEFAULT_CHUNK_SIZE) -> SearchBatch:
        return self.detectors[0].prepare_images(sources, chunk_size)

    def detect_instances(
        self, batch: SearchBatch, solver: GraphCutSolver, is_reported: Sequence[bool] | None = None
    ) -> MixtureOutput:
        """Return each instance once, with the component that gives it the highest calibrated score.

        A component that is not `is_reported` [component] still claims its instances, so that no other one reports them.
        With `search.count` it is not searched, because the reported components are known to be present.
        """
        if len(self.detectors) == 1:
            output = self.detectors[0].detect_instances(batch, solver)
            detections = {} if output.detections is None else {0: output.detections}
            order = np.arange(output.counts.sum())
            return MixtureOutput(detections, order, output.counts, output.is_truncated, output.best_scores)
        reported = [index for index in range(len(self.detectors)) if is_reported is None or is_reported[index]]
        searched = reported if self.search.count else range(len(self.detectors))
        matches = {index: self.detectors[index].match_template(batch) for index in searched}
        template_scores = torch.stack([best.scores[:, 0] for best, _ in matches.values()])
        (is_competitive,) = download_tensors(template_scores >= template_scores.amax(0) - TEMPLATE_SCORE_MARGIN)
        outputs = {}
        for index, is_parsed in zip(searched, is_competitive, strict=True):
            detector = self.detectors[index]
            proposals = detector.parse_matches(batch, *matches[index], is_parsed)
            outputs[index] = detector.detect_instances(batch, solver, proposals)
        return self._merge_outputs(outputs, reported, len(batch))

    def _merge_outputs(
        self, outputs: dict[int, DetectorOutput], reported: list[int], image_count: int
    ) -> MixtureOutput:
        """Suppress the duplicates among the components' `outputs`, and keep the instances of the `reported` ones."""
        rejected_scores = [np.where(outputs[index].counts, np.nan, outputs[index].best_scores) for index in reported]
        best_scores = np.fmax.reduce(rejected_scores)
        is_truncated = np.any([outputs[index].is_truncated for index in reported], axis=0)
        batches = {index: output.detections for index, output in outputs.items() if output.detections is not None}
        if not batches:
            return MixtureOutput({}, np.zeros(0, int), np.zeros(image_count, int), is_truncated, best_scores)
        components = np.repeat(list(batches), [len(detections) for detections in batches.values()])
        rows = np.concatenate([np.repeat(np.arange(image_count), outputs[index].counts) for index in batches])
        ranked, is_kept = self._suppress_duplicates(batches, components, rows, image_count)
        is_kept &= np.isin(components[ranked], reported)
        is_within_limit = is_kept.cumsum(1) <= (self.search.count or self.search.max_detections)
        is_truncated |= (is_kept & ~is_within_limit).any(1) & (self.search.count is None)
        is_kept &= is_within_limit
        is_selected = np.isin(np.arange(len(rows)), ranked[is_kept])
        detections = {
            index: candidates[upload_array(selected, self.parameters.device)]
            for index, candidates in batches.items()
            if len(selected := np.flatnonzero(is_selected[components == index]))
        }
        order = (is_selected.cumsum() - 1)[ranked[is_kept]]
        return MixtureOutput(detections, order, is_kept.sum(1), is_truncated, best_scores)

    def _suppress_duplicates(
        self, batches: dict[int, DetectionBatch], components: np.ndarray, rows: np.ndarray, image_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each image's indices [image, k] in the concatenated `batches`, best first, and which of them remain.

        `components` and `rows` [detection] hold the component and the image of each detection.
        """
        device = self.parameters.device
        log_odds = torch.cat(
            [self.detectors[index].compute_log_odds(detections.raw_scores) for index, detections in batches.items()]
        )
        poses = torch.cat([detections.instances.poses for detections in batches.values()])
        masks = torch.cat([self._resample_masks(index, detections) for index, detections in batches.items()])
        is_in_image = upload_array(rows == np.arange(image_count)[:, None], device)
        ranked = select_top_k(torch.where(is_in_image, log_odds, -torch.inf), int(np.bincount(rows).max()))
        overlap = compute_mask_overlap(poses[ranked], masks[ranked], self.parameters.frame)
        ranked_components = upload_array(components, device)[ranked]
        is_duplicate = torch.maximum(overlap, overlap.mT) > self.parameters.components[0].scoring.nms_overlap
        is_duplicate &= ranked_components[..., None] != ranked_components[:, None]
        host_ranked, is_kept = download_tensors(
            ranked, suppress_non_maxima(is_duplicate, is_in_image.gather(1, ranked))
        )
        return host_ranked, is_kept.copy()

    def _resample_masks(self, index: int, detections: DetectionBatch) -> Tensor:
        """Return masks [detection, *OVERLAP_GRID] of the model's frame for the `detections` of component `index`."""
        masks = resize_maps(detections.instances.masks, self.parameters.components[index].frame)
        return resize_maps(pad_to_frame(masks, self.parameters.frame), OVERLAP_GRID)[:, 0]
