"""Parsing and suspicious coincidence (section 4.1, steps 3 and 4), and the score of equation 8."""

import torch
from torch import Tensor

from hcm_torch.config.settings import Settings
from hcm_torch.learning.bottom_up.clustering import compute_composition_itv
from hcm_torch.learning.bottom_up.concepts import ChildScoreMaps, Concepts, split_into_chunks
from hcm_torch.learning.bottom_up.search_space import BestInstances, SearchSpace, get_level_geometry
from hcm_torch.ops.batch import gather_batched
from hcm_torch.parsing.score_maps import find_best_displacement

HORIZONTAL_WEIGHT = 0.001  # of the horizontal term and the prior on σ in a concept's score
MIN_ITV_VARIANCE = 0.002


def find_best_instances(concepts: Concepts, scales: list[ChildScoreMaps], space: SearchSpace) -> BestInstances:
    """Parse every view of every one of `scales` with every concept."""
    scale_scores = []
    scale_positions = []
    for children in scales:
        height, width = space.get_window_size(children)
        chunks = []
        for chunk in split_into_chunks(len(concepts), height * width * children.maps.shape[-1], children.maps.device):
            maps = children.score_concepts(concepts[chunk], concepts.anchors[chunk], (height, width))
            best_scores, y = maps.amax(2).max(1)  # Finding the row first is much faster than one argmax over the map.
            x = maps.gather(1, y[:, None, None].expand(-1, 1, width, -1))[:, 0].argmax(1)
            chunks.append((best_scores, torch.stack([x, y], -1)))
        scores, positions = (torch.cat(values) for values in zip(*chunks, strict=True))
        scale_scores.append(scores.unflatten(1, (space.image_count, -1)))
        scale_positions.append(positions.unflatten(1, (space.image_count, -1)))
    scores, views = torch.cat(scale_scores, 2).max(2)
    mirror_count = scale_scores[0].shape[2]
    positions = gather_batched(torch.cat(scale_positions, 2), views[..., None])[:, :, 0] + concepts.anchors[:, None]
    return BestInstances(scores, views // mirror_count, views % mirror_count, positions)


def apply_suspicious_coincidence(scores: Tensor, min_score: Tensor | float, min_image_fraction: float) -> Tensor:
    """Return [concept] whether `scores` [concept, image] reach `min_score` in `min_image_fraction` of the images."""
    return (scores >= min_score).float().mean(1) >= min_image_fraction - 1e-6


def _find_child_positions(concepts: Concepts, best: BestInstances, scales: list[ChildScoreMaps]) -> Tensor:
    """Return the cells [concept, image, child, 2] of the children of the instances `best`."""
    image_count = best.scores.shape[1]
    predicted = concepts.offsets[:, None] + best.positions[:, :, None]
    positions = predicted.clone()
    for index, children in enumerate(scales):
        views_per_image = children.maps.shape[-1] // image_count
        views = torch.arange(image_count, device=positions.device) * views_per_image + best.mirror_indices
        _, steps = find_best_displacement(
            children.maps,
            concepts.children[:, None].expand(-1, image_count, -1),
            predicted + children.margin,
            views[..., None],
            children.radius,
            children.stiffness,
        )
        positions += (best.scale_indices == index)[..., None, None] * steps
    return positions


def compute_concept_scores(
    concepts: Concepts,
    best: BestInstances,
    scales: list[ChildScoreMaps],
    space: SearchSpace,
    level: int,
    settings: Settings,
) -> Tensor:
    """Return [concept] the log of equation 8 per image and leaf, with the best parse in place of the sum over parses.

    The Gaussians are fitted to the parses, so the horizontal term reduces to half the log of their variance. The prior
    on σ is N(0, β). The prior on μ is the range of distances that composition allows, and a cost of the spread.
    """
    bottom_up = settings.bottom_up
    geometry = get_level_geometry(space, level)
    positions = _find_child_positions(concepts, best, scales)
    itv = compute_composition_itv(positions, concepts.children[:, None], level, len(space.maps[0]))
    variance = (itv - itv.mean(1, keepdim=True)).square().mean(1) + MIN_ITV_VARIANCE
    horizontal = variance.log().sum(-1) / 2 * settings.learn.itv
    log_prior = -variance.sum(-1) / (2 * bottom_up.prior_variance * space.image_count)
    spread = concepts.offsets.float().square().sum(-1).mean(1).sqrt() / geometry.max_child_distance
    data = best.scores.sort(1).values
    # Without suspicious coincidence, one good instance counts as much as one in every image.
    outlier_count = int(space.image_count * (1 - bottom_up.min_image_fraction))
    data = data[:, outlier_count:].mean(1) if settings.learn.coincidence else data[:, -1]
    return data + HORIZONTAL_WEIGHT * (log_prior - horizontal) - geometry.spread_cost * spread
