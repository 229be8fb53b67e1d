"""Composition (section 4.1, step 1): triplets of nearby instances."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.learning.bottom_up.concepts import LevelGeometry
from hcm_torch.ops.batch import TensorBatch, gather_batched, select_top_k
from hcm_torch.ops.transfer import upload_tensor
from hcm_torch.parsing.score_maps import compute_distance_transform


@dataclass(frozen=True)
class Instances(TensorBatch):
    """Instances of concepts, with the leading dimensions [view, k] or [triplet, 3]."""

    concepts: Tensor
    positions: Tensor  # [..., 2] cells
    scores: Tensor


def find_local_maxima(maps: Tensor) -> Tensor:
    """Return whether each cell of `maps` [concept, H, W, view] is the maximum of its 3 x 3 neighborhood."""
    return maps >= compute_distance_transform(F.pad(maps, (0, 0, 1, 1, 1, 1)), 1)


def find_instances(peaks: Tensor, count: int) -> Instances:
    """Return the best `count` instances [view, count] in `peaks` [concept, H, W, view], at most one in a cell."""
    scores, concepts = (values.flatten(0, 1).T for values in peaks.max(0))
    cells = select_top_k(scores, count)
    positions = torch.stack([cells % peaks.shape[2], cells // peaks.shape[2]], -1)
    return Instances(gather_batched(concepts, cells), positions, gather_batched(scores, cells))


def sample_compositions(
    instances: Instances, geometry: LevelGeometry, sample_count: int, generator: torch.Generator
) -> Instances:
    """Draw `sample_count` triplets of `instances` [view, k], and return those that satisfy the level's prior on μ."""
    view_count, count = instances.scores.shape
    dx, dy = (axis[:, :, None] - axis[:, None] for axis in instances.positions.movedim(-1, 0).float().contiguous())
    distances = dx.square_().addcmul_(dy, dy)
    is_neighbor = (distances >= geometry.min_child_distance**2) & (distances <= geometry.max_child_distance**2)
    is_neighbor &= (instances.scores[:, :, None] > 0) & (instances.scores[:, None] > 0)
    ranks = is_neighbor.flatten(1).cumsum(1, dtype=torch.int32)  # of the pairs of neighbors
    bounds = F.pad(ranks[:, count - 1 :: count], (1, 0))
    uniform = upload_tensor(torch.rand(3, view_count, sample_count // view_count, generator=generator), ranks.device)
    instance_counts = (instances.scores > 0).sum(1, keepdim=True)
    a = (uniform[0] ** 1.5 * instance_counts).long()  # Better instances are drawn more often.
    first_ranks = gather_batched(bounds, a)
    neighbor_counts = gather_batched(bounds.diff(), a)
    b, c = (
        torch.searchsorted(ranks, first_ranks + (values * neighbor_counts).int(), right=True) % count
        for values in uniform[1:]
    )
    ab, ac, bc = (gather_batched(is_neighbor.flatten(1), i * count + j) for i, j in ((a, b), (a, c), (b, c)))
    members = torch.stack([a, b, c], -1).flatten(1)
    triplets = instances.map(lambda values: gather_batched(values, members).unflatten(1, (-1, 3)))
    triplets = triplets[(ab & ac & bc).nonzero(as_tuple=True)]
    # Order the children by concept and then by position, so that equal shapes have equal orders.
    keys = triplets.concepts * 100_000 + triplets.positions[..., 0] * 7 + triplets.positions[..., 1] * 4
    order = keys.argsort(dim=1, stable=True)
    return triplets.map(lambda values: gather_batched(values, order))
