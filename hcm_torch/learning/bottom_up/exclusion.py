"""Competitive exclusion (section 4.1, step 5)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.ops.nms import suppress_non_maxima

NMS_ITERATIONS = 16


def apply_competitive_exclusion(
    leaf_cells: Tensor, covered_cells: Tensor, cell_count: int, max_overlap: float
) -> Tensor:
    """Return the keep mask [concept] of concepts that are sorted best first.

    `leaf_cells` [concept, n] indexes the cells of the leaves of a concept's instances, and `covered_cells`
    [concept, m] the cells that those instances explain. A concept is removed if a better one that is kept covers more
    than `max_overlap` of its leaves.
    """
    coverage = torch.zeros(cell_count, len(leaf_cells), device=leaf_cells.device).scatter_(0, covered_cells.T, 1.0)
    covered_counts = F.embedding_bag(leaf_cells, coverage, mode="sum")  # [covered, covering]
    conflicts = (covered_counts > max_overlap * leaf_cells.shape[1]).T.contiguous()
    return suppress_non_maxima(conflicts, torch.ones_like(conflicts[0]), NMS_ITERATIONS)
