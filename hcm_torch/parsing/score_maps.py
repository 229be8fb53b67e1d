"""Operations on score maps, which parsing and the bottom-up process share.

Score maps are [map, H, W, view]. With the views innermost, a shift of a map copies contiguous rows.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.ops.batch import concatenate_chunks, split_for_cache
from hcm_torch.ops.transforms import Size, make_grid


def _transform_chunk(maps: Tensor, radius: int, stiffness: Tensor | None) -> Tensor:
    for axis, dimension in enumerate((2, 1)):
        length = maps.shape[dimension] - 2 * radius
        best = maps.narrow(dimension, radius, length)
        for step in range(1, radius + 1):
            before = maps.narrow(dimension, radius - step, length)
            after = maps.narrow(dimension, radius + step, length)
            displaced = torch.maximum(before, after)
            if stiffness is not None:
                displaced.sub_(stiffness[:, axis, None, None, None], alpha=step**2)
            best = torch.maximum(best, displaced, out=displaced)
        maps = best
    return maps


def compute_distance_transform(maps: Tensor, radius: int, stiffness: Tensor | None = None) -> Tensor:
    """Return the maximum of `maps` within `radius` cells, less `stiffness` [map, 2] per squared cell of displacement.

    The result is smaller by `radius` at each border.
    """
    chunks = [
        _transform_chunk(maps[chunk], radius, None if stiffness is None else stiffness[chunk])
        for chunk in split_for_cache(len(maps), maps[0].numel() // 2, maps.device)
    ]
    return concatenate_chunks(chunks)


def _compute_window_indices(maps: Tensor, indices: Tensor, corners: Tensor, size: Size) -> Tensor:
    """Return the flat cells [n, *size, slot] of the windows of `maps` at `indices` [n, slot], clamped to the maps."""
    _, height, width, _ = maps.shape
    steps = torch.arange(max(size), device=maps.device)[:, None]
    rows = indices[:, None] * height + (corners[:, None, :, 1] + steps[: size[0]]).clamp_(0, height - 1)
    columns = (corners[:, None, :, 0] + steps[: size[1]]).clamp_(0, width - 1)
    # Repeating the rows first keeps the innermost loop of the addition long.
    cells = (rows * width).int().repeat(1, 1, size[1]).add_(columns.int().flatten(1)[:, None])
    return cells.view(len(indices), *size, -1)


def sum_child_windows(maps: Tensor, children: Tensor, corners: Tensor, weights: Tensor, size: Size) -> Tensor:
    """Return [node, *size, view]: the sums, under `weights` [node, slot], of windows of the `children`'s `maps`.

    `children` is [node, slot], and `corners` [node, slot, 2] holds the x and y of each window's first cell. Beyond
    their borders, the maps repeat their last cells.
    """
    indices = _compute_window_indices(maps, children, corners, size).flatten(0, 2)
    bag_weights = weights.repeat(1, size[0] * size[1]).view(indices.shape)
    sums = F.embedding_bag(indices, maps.flatten(0, 2), mode="sum", per_sample_weights=bag_weights)
    return sums.view(len(children), *size, -1)


def extract_windows(maps: Tensor, indices: Tensor, corners: Tensor, size: Size) -> Tensor:
    """Return the windows [n, *size, view] of `maps` at `indices` [n], whose first cells are `corners` [n, 2]."""
    cells = _compute_window_indices(maps, indices[:, None], corners[:, None], size).flatten()
    return maps.flatten(0, 2).index_select(0, cells).view(len(indices), *size, -1)


def sample_cells(maps: Tensor, indices: Tensor, cells: Tensor, views: Tensor) -> Tensor:
    """Return `maps` at `indices` [...], `cells` [..., 2] and `views` [...], with the cells clamped to the maps."""
    return maps[indices, cells[..., 1].clamp(0, maps.shape[1] - 1), cells[..., 0].clamp(0, maps.shape[2] - 1), views]


def find_best_displacement(
    maps: Tensor, indices: Tensor, positions: Tensor, views: Tensor, radius: int, stiffness: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the value of `compute_distance_transform` at cells `positions` [..., 2], and its argmax [..., 2]."""
    displacements = make_grid((2 * radius + 1,) * 2, maps.device).flatten(0, 1)
    steps = displacements.long()
    costs = (stiffness + 1e-6) @ displacements.square().T
    scores = sample_cells(maps, indices[..., None], (positions + radius)[..., None, :] + steps, views[..., None])
    score, best = scores.sub_(costs[indices]).max(-1)
    return score, steps[best]
