"""The bottom-up process (section 4.1): one vocabulary for each level, until no composition recurs."""

import itertools
import time
from dataclasses import dataclass

import torch
from torch import Tensor

from hcm_torch.config.settings import Settings
from hcm_torch.features.edgelets import STRIDE
from hcm_torch.learning.bottom_up.clustering import cluster_compositions
from hcm_torch.learning.bottom_up.coincidence import (
    apply_suspicious_coincidence,
    compute_concept_scores,
    find_best_instances,
)
from hcm_torch.learning.bottom_up.composition import Instances, find_instances, find_local_maxima, sample_compositions
from hcm_torch.learning.bottom_up.concepts import ChildScoreMaps, Concepts
from hcm_torch.learning.bottom_up.exclusion import apply_competitive_exclusion
from hcm_torch.learning.bottom_up.search_space import BestInstances, SearchSpace, get_level_geometry
from hcm_torch.ops.batch import select_top_k
from hcm_torch.results import Vocabulary


@dataclass(frozen=True)
class VocabularyLevel:
    """A vocabulary, best concept first, and its row of Table 2."""

    concepts: Concepts
    best: BestInstances | None  # None on level 0, and where the concepts come from different images
    instance_counts: Tensor  # [concept]
    step_counts: tuple[int, ...]  # after composition, after clustering and after suspicious coincidence
    seconds: float


def summarize_vocabularies(levels: list[VocabularyLevel]) -> list[Vocabulary]:
    """Return `levels` as NumPy arrays and plain values."""
    degrees_per_channel = 180 / len(levels[0].concepts)
    return [
        Vocabulary(
            level=index,
            compositions=level.step_counts[0],
            clusters=level.step_counts[1],
            after_coincidence=level.step_counts[2],
            after_exclusion=len(level.concepts),
            seconds=level.seconds,
            sketches=(level.concepts.leaves.cpu() * torch.tensor([STRIDE, STRIDE, degrees_per_channel])).numpy(),
            children=level.concepts.children.cpu().numpy(),
            instances=level.instance_counts.cpu().numpy(),
        )
        for index, level in enumerate(levels)
    ]


def _find_all_instances(maps: list[Tensor], count: int, min_score: Tensor | float) -> tuple[Instances, Tensor]:
    """Return the best `count` instances of each view of `maps`, and each concept's number above `min_score`."""
    peaks = [scale_maps * find_local_maxima(scale_maps) for scale_maps in maps]
    counts = torch.stack([(scale_peaks >= min_score).sum((1, 2, 3)) for scale_peaks in peaks]).sum(0)
    return Instances.cat([find_instances(scale_peaks, count) for scale_peaks in peaks]), counts


def learn_vocabularies(space: SearchSpace, generator: torch.Generator, settings: Settings) -> list[VocabularyLevel]:
    """Return the vocabularies of `space`, from the edgelets up to the last level on which a composition recurs."""
    start_time = time.perf_counter()
    options = settings.bottom_up
    learn = settings.learn
    maps = space.maps
    concepts = Concepts.from_channels(len(maps[0]), maps[0].device)
    instances, _ = _find_all_instances(maps, space.instance_count, 0.0)
    min_score = (space.min_response_ratio * instances.scores.mean()).clamp_min(1e-3)
    instances, instance_counts = _find_all_instances(maps, space.instance_count, min_score)
    levels = [VocabularyLevel(concepts, None, instance_counts, (0, 0, 0), time.perf_counter() - start_time)]
    for level in itertools.count(1):
        start_time = time.perf_counter()
        geometry = get_level_geometry(space, level)
        triplets = sample_compositions(instances, geometry, options.triplet_count, generator)
        if not len(triplets):
            break
        concepts, cluster_count = cluster_compositions(triplets, concepts, space, level, options.candidates, generator)
        if not len(concepts):
            break
        scales = [ChildScoreMaps(scale_maps, geometry) for scale_maps in maps]
        best = find_best_instances(concepts, scales, space)
        if learn.coincidence and not learn.use_random_vocabulary:
            recurring = apply_suspicious_coincidence(best.scores, min_score, options.min_image_fraction).nonzero()[:, 0]
            concepts = concepts[recurring]
            best = best[recurring]
        step_counts = (len(triplets), cluster_count, len(concepts))
        if not len(concepts):
            break
        if learn.use_random_vocabulary:
            order = torch.randperm(len(concepts), generator=generator).to(best.scores.device)
        else:
            order = select_top_k(compute_concept_scores(concepts, best, scales, space, level, settings), len(concepts))
        if learn.exclusion:
            order = order[
                apply_competitive_exclusion(*space.locate_leaves(concepts[order], best[order]), geometry.max_overlap)
            ]
        order = order[: options.vocabulary]
        concepts = concepts[order]
        maps = [space.compute_maps(children, concepts) for children in scales]
        scales.clear()  # Release these maps before the next level allocates its own.
        instances, instance_counts = _find_all_instances(maps, space.instance_count, min_score)
        levels.append(
            VocabularyLevel(concepts, best[order], instance_counts, step_counts, time.perf_counter() - start_time)
        )
    return levels
