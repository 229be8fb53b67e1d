"""Batched k-means."""

import torch
from torch import Tensor

from hcm_torch.ops.batch import gather_batched


def run_kmeans(
    points: Tensor, valid_mask: Tensor, cluster_counts: Tensor, max_clusters: int, iteration_count: int
) -> tuple[Tensor, Tensor]:
    """Cluster each set of `points` [set, n, d] into `cluster_counts` [set] clusters by Lloyd's algorithm.

    `valid_mask` [set, n] selects the points. A set's first points are its initial centers, so the caller must shuffle
    them and put the valid ones first. Returns centers [set, max_clusters, d] and one-hot memberships
    [set, n, max_clusters].
    """
    cluster_indices = torch.arange(max_clusters, device=points.device).expand(len(points), -1)
    centers = gather_batched(points, cluster_indices)
    unused_penalty = torch.where(cluster_indices < cluster_counts[:, None], 0.0, torch.inf)
    weights = valid_mask[..., None].to(points.dtype)
    for _ in range(iteration_count):
        distances = torch.baddbmm(((centers**2).sum(-1) + unused_penalty)[:, None], points, centers.mT, alpha=-2)
        memberships = torch.zeros_like(distances).scatter_(2, distances.argmin(-1, keepdim=True), weights)
        sizes = memberships.sum(1)[..., None]
        centers = torch.where(sizes > 0, memberships.mT @ points / sizes.clamp_min(1), centers)
    return centers, memberships
