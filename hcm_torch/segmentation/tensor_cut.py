"""The minimum cut as tensor operations, by the primal-dual algorithm of Chambolle and Pock (2011).

The labels are relaxed to u in [0, 1], and E(u) = Σ w |∇u| - Σ log_odds u is minimized; every threshold of a minimizer
is a minimum cut. The dual variables are flows p, |p| <= w, which give the lower bound -Σ max(div p + log_odds, 0) of E.
A view stops when the energy of u > 0.5 is within a tolerance of that bound, so its mask does not depend on the batch.
"""

import warnings
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

PRIMAL_STEP = 0.1
DUAL_STEP = 1 / (8 * PRIMAL_STEP)  # 8 bounds the squared norm of the gradient operator
CHECK_INTERVAL = 20  # iterations between evaluations of the duality gap
MAX_CHECK_COUNT = 50
GAP_PER_PIXEL = 1e-4  # tolerance of the duality gap, in log-odds


def _compute_gradient(labels: Tensor) -> Tensor:
    """Return the forward differences [view, 2, H, W] of `labels` [view, H, W], with 0 at the far borders."""
    return torch.stack([F.pad(labels.diff(dim=2), (0, 1)), F.pad(labels.diff(dim=1), (0, 0, 0, 1))], 1)


def _compute_divergence(flows: Tensor) -> Tensor:
    return F.pad(flows[:, 0], (1, 0)).diff(dim=2) + F.pad(flows[:, 1], (0, 0, 1, 0)).diff(dim=1)


def compute_cut_energy(masks: Tensor, terms: Tensor) -> Tensor:
    """Return the energy [view] of boolean `masks` [view, H, W] under the `terms` of `solve_tensor_cut`."""
    labels = masks.to(terms.dtype)
    return (terms[:, 1:] * _compute_gradient(labels).abs()).sum((1, 2, 3)) - (terms[:, 0] * labels).sum((1, 2))


def solve_primal_dual(terms: Tensor) -> Tensor:
    """Compute `solve_tensor_cut` with plain operations, on any device."""
    terms = terms.float()
    log_odds = terms[:, 0]
    capacities = terms[:, 1:]
    negated_capacities = -capacities
    labels = extrapolated = (log_odds > 0).float()
    flows = torch.zeros_like(capacities)
    masks = torch.zeros_like(labels, dtype=torch.bool)
    is_solved = torch.zeros(len(terms), dtype=torch.bool, device=terms.device)
    for _ in range(MAX_CHECK_COUNT):
        for _ in range(CHECK_INTERVAL):
            flows = flows.add_(_compute_gradient(extrapolated), alpha=DUAL_STEP).clamp_(negated_capacities, capacities)
            residuals = _compute_divergence(flows).add_(log_odds)
            updated = labels.add(residuals, alpha=PRIMAL_STEP).clamp_(0, 1)
            extrapolated = labels.lerp_(updated, 2.0)
            labels = updated
        masks = torch.where(is_solved[:, None, None], masks, labels > 0.5)
        gaps = compute_cut_energy(masks, terms) + residuals.relu().sum((1, 2))
        is_solved |= gaps <= GAP_PER_PIXEL * log_odds[0].numel()
        if is_solved.all():
            break
    return masks


@cache
def _can_run_kernel(device: torch.device) -> bool:
    """Triton is missing on some platforms, and elsewhere needs a C compiler and a recent GPU."""
    try:
        _run_kernel(torch.zeros(1, 3, 16, 16, dtype=torch.float16, device=device))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        warnings.warn(f"graph cuts use slower tensor operations, because Triton failed: {error}", stacklevel=1)
        return False
    return True


def _run_kernel(terms: Tensor) -> Tensor:
    from hcm_torch.segmentation.tensor_cut_kernel import run_primal_dual_kernel  # Importing Triton is slow.

    with torch.cuda.device(terms.device):
        return run_primal_dual_kernel(terms, PRIMAL_STEP, DUAL_STEP, CHECK_INTERVAL, MAX_CHECK_COUNT, GAP_PER_PIXEL)


def _solve_on_cuda(terms: Tensor) -> Tensor:
    return _run_kernel(terms) if _can_run_kernel(terms.device) else solve_primal_dual(terms)


_library = torch.library.Library("hcm_torch", "FRAGMENT")
_library.define("solve_tensor_cut(Tensor terms) -> Tensor")
_library.impl("solve_tensor_cut", solve_primal_dual, "CPU")
_library.impl("solve_tensor_cut", _solve_on_cuda, "CUDA")


def solve_tensor_cut(terms: Tensor) -> Tensor:
    """Return boolean masks [view, H, W] of nearly minimum energy. On CUDA this is one kernel.

    `terms` [view, 3, H, W] holds the foreground log-odds and the pairwise costs to the right and lower neighbors.
    """
    masks: Tensor = torch.ops.hcm_torch.solve_tensor_cut(terms)
    return masks
