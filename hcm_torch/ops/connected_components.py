"""Batched connected components, by union-find on the foreground runs of each row."""

import torch
import torch.nn.functional as F
from torch import Tensor

RUNS_PER_ROW = 4  # mean number that the first pass can hold; masks with more take further passes
HOOKING_ROUND_COUNT = 4  # in the first pass


def _label_runs(bounds: Tensor, width: int, round_count: int, jump_count: int) -> tuple[Tensor, Tensor]:
    """Return a label [run] that is equal for connected runs, and whether `round_count` rounds of hooking converged.

    `bounds` [2 x run] holds the ascending flat indices at which the runs start and stop, in rows of `width` pixels.
    """
    starts = bounds[::2]
    labels = torch.arange(len(starts), device=bounds.device)
    # Two runs in consecutive rows first touch where one of them starts. An odd position is inside a run.
    positions = torch.searchsorted(bounds, torch.cat([starts - width, starts + width]), right=True)
    runs = labels.repeat(2)
    edges = torch.stack([runs, torch.where(positions % 2 == 1, positions // 2, runs)])
    for _ in range(round_count):
        first, second = labels.take(edges)
        labels.scatter_reduce_(0, torch.maximum(first, second), torch.minimum(first, second), "amin")
        for _ in range(jump_count):
            labels = labels.index_select(0, labels)
    return labels, torch.eq(*labels.take(edges)).all()


def remove_small_components(masks: Tensor, min_area_ratio: float, regions: Tensor | None = None) -> Tensor:
    """Return boolean `masks` [..., H, W] without the components below `min_area_ratio` of each mask's largest.

    Only the area within the boolean `regions` [..., H, W] counts, if they are given.
    The components are 4-connected. An ordinary batch takes one pass, and so one synchronization.
    """
    padded = F.pad(masks, (1, 0, 0, 1))  # The background separates consecutive rows and masks.
    height, width = padded.shape[-2:]
    pixel_count = padded.numel()
    is_bound = padded.flatten() ^ padded.flatten().roll(1)
    run_count = RUNS_PER_ROW * pixel_count // width
    round_count = HOOKING_ROUND_COUNT
    while True:
        bounds = is_bound.nonzero_static(size=2 * run_count, fill_value=pixel_count)[:, 0].contiguous()
        labels, has_converged = _label_runs(bounds, width, round_count, height.bit_length())
        is_complete, is_labeled = torch.stack([bounds[-1] == pixel_count, has_converged]).tolist()
        if is_complete and is_labeled:
            break
        run_count *= 1 if is_complete else 4
        round_count *= 1 if is_labeled else 2

    starts, stops = bounds.view(-1, 2).unbind(1)
    lengths = stops - starts
    if regions is not None:
        counts = F.pad(F.pad(regions, (1, 0, 0, 1)).flatten().cumsum(0), (1, 0))
        lengths = counts.take(stops) - counts.take(starts)
    areas = torch.zeros_like(labels).scatter_add_(0, labels, lengths).take(labels)
    mask_indices = starts // (height * width)
    max_areas = areas.new_zeros(pixel_count // (height * width) + 1).scatter_reduce_(0, mask_indices, areas, "amax")
    is_kept = (areas >= min_area_ratio * max_areas.take(mask_indices)).int()
    steps = is_kept.new_zeros(pixel_count + 1).scatter_(0, bounds, torch.stack([is_kept, -is_kept], 1).flatten())
    return steps[:-1].cumsum(0, dtype=torch.int32).view_as(padded)[..., :-1, 1:].bool()
