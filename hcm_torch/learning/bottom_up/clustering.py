"""Clustering (section 4.1, step 2): k-means on the ITV, separately for each triple of concepts."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.learning.bottom_up.composition import Instances
from hcm_torch.learning.bottom_up.concepts import Concepts
from hcm_torch.learning.bottom_up.search_space import SearchSpace
from hcm_torch.ops.batch import gather_batched, select_top_k
from hcm_torch.ops.itv import compute_itv
from hcm_torch.ops.kmeans import run_kmeans
from hcm_torch.ops.transfer import upload_tensor

MAX_POINTS_PER_GROUP = 256
MEAN_CLUSTER_SIZE = 6
KMEANS_ITERATIONS = 4
MAX_LEAF_OVERLAP = 0.12


def compute_composition_itv(positions: Tensor, children: Tensor, level: int, orientation_count: int) -> Tensor:
    """Return the ITV of concepts `children` [..., 3] at `positions` [..., 3, 2]. Only edgelets have an angle."""
    angles = (children * (math.pi / orientation_count * (level == 1))).expand(positions.shape[:-1])
    return compute_itv(F.pad(torch.cat([positions.float(), angles[..., None]], -1), (0, 1), value=1.0), level == 1)


def compute_leaf_overlap(leaves: Tensor, block_size: int) -> Tensor:
    """Return [concept] the fraction of `leaves` [concept, leaf, 3] that share a block of cells with another."""
    x, y = (leaves[..., :2] // block_size).unbind(-1)
    return ((x * 1000 + y).sort(1).values.diff(dim=1) == 0).sum(1) / x.shape[1]


def group_compositions(keys: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return a random sample [group, slot] of the indices of each value of `keys` [triplet], and its valid mask."""
    shuffled = upload_tensor(torch.randperm(len(keys), generator=generator), keys.device)
    keys, order = keys[shuffled].sort(stable=True)
    group_sizes = keys.unique_consecutive(return_counts=True)[1]
    slot_count = max(4, min(MAX_POINTS_PER_GROUP, 2 * len(keys) // len(group_sizes)))
    slots = torch.arange(slot_count, device=keys.device)
    valid_mask = slots < group_sizes[:, None]
    return shuffled[order[(group_sizes.cumsum(0) - group_sizes)[:, None] + slots * valid_mask]], valid_mask


def cluster_compositions(
    triplets: Instances,
    vocabulary: Concepts,
    space: SearchSpace,
    level: int,
    max_count: int,
    generator: torch.Generator,
) -> tuple[Concepts, int]:
    """Return the best `max_count` clusters of `triplets` as concepts, and the number of all clusters.

    A concept has the shape of its cluster's medoid, and the cluster's mean and variance. Clusters are ranked by size
    and mean score.
    """
    orientation_count = len(space.maps[0])
    keys = space.compute_position_keys(triplets.positions, level)
    for child in triplets.concepts.unbind(1):
        keys = keys * len(vocabulary) + child
    members, valid_mask = group_compositions(keys, generator)
    points = compute_composition_itv(triplets.positions, triplets.concepts, level, orientation_count)[members]
    cluster_counts = (valid_mask.sum(1) / MEAN_CLUSTER_SIZE).ceil()
    max_clusters = math.ceil(members.shape[1] / MEAN_CLUSTER_SIZE)
    centers, memberships = run_kmeans(points, valid_mask, cluster_counts, max_clusters, KMEANS_ITERATIONS)

    distances = centers.square().sum(-1)[:, None] - 2 * points @ centers.mT + points.square().sum(-1, keepdim=True)
    medoids = gather_batched(members, (distances + 1e6 * (1 - memberships)).argmin(1)).flatten()
    sizes = memberships.sum(1).flatten()
    second_moments = (memberships.mT @ points.square()).flatten(0, 1) / sizes.clamp_min(1)[:, None]
    score_sums = (memberships * triplets.scores.mean(1)[members, None]).sum(1).flatten()
    cluster_count = int((sizes > 0).sum())
    best = select_top_k(score_sums / sizes.clamp_min(1) ** 0.8, min(cluster_count, 3 * max_count))

    children = triplets.concepts[medoids[best]]
    positions = space.locate_children(vocabulary, children, triplets.positions[medoids[best]], level)
    anchors = positions.float().mean(1).round().long()
    offsets = positions - anchors[:, None]
    leaves = (vocabulary.leaves[children] + F.pad(offsets, (0, 1))[:, :, None]).flatten(1, 2)
    means = centers.flatten(0, 1)[best]
    itv_shift = means - compute_composition_itv(offsets, children, level, orientation_count)
    concepts = Concepts(children, offsets, leaves, anchors, itv_shift, (second_moments[best] - means.square()).relu())
    is_disjoint = compute_leaf_overlap(leaves, space.leaf_block_size) <= MAX_LEAF_OVERLAP
    return concepts[is_disjoint.nonzero()[:max_count, 0]], cluster_count
