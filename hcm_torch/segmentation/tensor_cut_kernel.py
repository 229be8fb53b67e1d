"""`tensor_cut.solve_primal_dual` as one Triton kernel, in which one program iterates one view to convergence."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_SIZE = 4096  # pixels that a program updates at once
WARP_COUNT = 32


@triton.jit
def _compute_residuals(log_odds, flows, pixels, is_valid, width, pixel_count):  # type: ignore[no-untyped-def]
    """Return div p + log_odds at `pixels`. The flow out of a row's last pixel is 0, so rows need no separation."""
    residuals = tl.load(log_odds + pixels, is_valid, 0.0).to(tl.float32)
    residuals += tl.load(flows + pixels, is_valid, 0.0) - tl.load(flows + pixels - 1, is_valid & (pixels > 0), 0.0)
    lower_flows = flows + pixel_count + pixels
    return (
        residuals
        + tl.load(lower_flows, is_valid, 0.0)
        - tl.load(lower_flows - width, is_valid & (pixels >= width), 0.0)
    )


@triton.jit(do_not_specialize=["width", "pixel_count"])
def _solve_views(  # type: ignore[no-untyped-def]
    terms,
    state,
    width,
    pixel_count,
    primal_step,
    dual_step,
    check_interval,
    max_check_count,
    max_gap,
    BLOCK_SIZE: tl.constexpr,
):
    # A barrier makes the program's own writes to global memory visible to all its threads.
    log_odds = terms + tl.program_id(0).to(tl.int64) * 3 * pixel_count
    labels = state + tl.program_id(0).to(tl.int64) * 4 * pixel_count
    extrapolated = labels + pixel_count
    flows = extrapolated + pixel_count
    check_count = 0
    gap = max_gap + 1.0
    while (check_count < max_check_count) & (gap > max_gap):
        for _ in range(check_interval):
            for start in range(0, pixel_count, BLOCK_SIZE):
                pixels = start + tl.arange(0, BLOCK_SIZE)
                center = tl.load(extrapolated + pixels, pixels < pixel_count, 0.0)
                has_right = (pixels < pixel_count) & (pixels % width < width - 1)
                has_lower = pixels < pixel_count - width
                right = tl.load(extrapolated + pixels + 1, has_right, 0.0)
                lower = tl.load(extrapolated + pixels + width, has_lower, 0.0)
                right_capacity = tl.load(log_odds + pixel_count + pixels, has_right, 0.0).to(tl.float32)
                lower_capacity = tl.load(log_odds + 2 * pixel_count + pixels, has_lower, 0.0).to(tl.float32)
                right_flow = tl.load(flows + pixels, has_right, 0.0) + dual_step * (right - center)
                lower_flow = tl.load(flows + pixel_count + pixels, has_lower, 0.0) + dual_step * (lower - center)
                right_flow = tl.minimum(tl.maximum(right_flow, -right_capacity), right_capacity)
                lower_flow = tl.minimum(tl.maximum(lower_flow, -lower_capacity), lower_capacity)
                tl.store(flows + pixels, right_flow, has_right)
                tl.store(flows + pixel_count + pixels, lower_flow, has_lower)
            tl.debug_barrier()
            for start in range(0, pixel_count, BLOCK_SIZE):
                pixels = start + tl.arange(0, BLOCK_SIZE)
                is_valid = pixels < pixel_count
                previous = tl.load(labels + pixels, is_valid, 0.0)
                residuals = _compute_residuals(log_odds, flows, pixels, is_valid, width, pixel_count)
                updated = tl.minimum(tl.maximum(previous + primal_step * residuals, 0.0), 1.0)
                tl.store(labels + pixels, updated, is_valid)
                tl.store(extrapolated + pixels, 2 * updated - previous, is_valid)
            tl.debug_barrier()

        gaps = tl.zeros([BLOCK_SIZE], tl.float32)
        for start in range(0, pixel_count, BLOCK_SIZE):
            pixels = start + tl.arange(0, BLOCK_SIZE)
            is_valid = pixels < pixel_count
            has_right = is_valid & (pixels % width < width - 1)
            has_lower = pixels < pixel_count - width
            is_foreground = tl.load(labels + pixels, is_valid, 0.0) > 0.5
            is_right_cut = has_right & ((tl.load(labels + pixels + 1, has_right, 0.0) > 0.5) != is_foreground)
            is_lower_cut = has_lower & ((tl.load(labels + pixels + width, has_lower, 0.0) > 0.5) != is_foreground)
            terms_of_gap = tl.maximum(_compute_residuals(log_odds, flows, pixels, is_valid, width, pixel_count), 0.0)
            terms_of_gap -= tl.load(log_odds + pixels, is_foreground, 0.0).to(tl.float32)
            terms_of_gap += tl.load(log_odds + pixel_count + pixels, is_right_cut, 0.0).to(tl.float32)
            gaps += terms_of_gap + tl.load(log_odds + 2 * pixel_count + pixels, is_lower_cut, 0.0).to(tl.float32)
        gap = tl.sum(gaps)
        check_count += 1
        tl.debug_barrier()


def run_primal_dual_kernel(
    terms: Tensor, primal_step: float, dual_step: float, check_interval: int, max_check_count: int, gap_per_pixel: float
) -> Tensor:
    """Return the masks [view, H, W] for `terms` [view, 3, H, W]. The other arguments are `tensor_cut`'s constants."""
    view_count, _, height, width = terms.shape
    # The labels, their extrapolation, and the flows to the right and down.
    state = torch.zeros(view_count, 4, height, width, dtype=torch.float32, device=terms.device)
    state[:, :2] = terms[:, :1] > 0
    _solve_views[(view_count,)](
        terms.contiguous(),
        state,
        width,
        height * width,
        primal_step,
        dual_step,
        check_interval,
        max_check_count,
        gap_per_pixel * height * width,
        BLOCK_SIZE=BLOCK_SIZE,
        num_warps=WARP_COUNT,
        num_stages=1,
    )
    return state[:, 0] > 0.5
