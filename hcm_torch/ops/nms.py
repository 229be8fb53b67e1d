"""Batched non-maximum suppression (NMS) on a matrix of conflicts."""

import torch
from torch import Tensor


def suppress_non_maxima(conflicts: Tensor, valid_mask: Tensor, iteration_count: int = 8) -> Tensor:
    """Return the boolean keep mask [..., n] of batched non-maximum suppression.

    Candidates must be sorted by descending score. `conflicts` [..., n, n] is true where candidate i suppresses j;
    `valid_mask` [..., n] selects the eligible candidates. The result can differ from sequential greedy suppression
    when a chain of conflicts is longer than `iteration_count`, but never contains a conflicting pair.
    """
    count = valid_mask.shape[-1]
    batch_size = valid_mask.shape[:-1].numel()
    suppresses = conflicts.triu(1).float().reshape(batch_size, count, count)
    valid = keep = valid_mask.float().reshape(batch_size, 1, count)
    for _ in range(iteration_count):
        keep = torch.baddbmm(valid, keep, suppresses, alpha=-1).relu_()  # 1 if valid and not suppressed
    return (torch.baddbmm(keep, keep, suppresses, alpha=-1) > 0).view(valid_mask.shape)


def select_first_kept(keep: Tensor, count: int) -> Tensor:
    """Return the indices [..., count] of the first true entries of `keep` [..., n], padded with false entries."""
    return torch.argsort((~keep).to(torch.uint8), dim=-1, stable=True)[..., :count]
