import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from hcm_torch.ops.filters import blur_gaussian
from hcm_torch.segmentation.solver_pool import GraphCutSolver
from hcm_torch.segmentation.tensor_cut import GAP_PER_PIXEL, compute_cut_energy, solve_primal_dual, solve_tensor_cut


def make_problems(count, height, width, device, smoothness=1.0):
    generator = torch.Generator().manual_seed(0)
    log_odds = torch.randn(count, 1, height, width, generator=generator)
    pairwise_costs = smoothness * torch.rand(count, 2, height, width, generator=generator)
    return log_odds.to(device), pairwise_costs.to(device)


def compute_energies(masks, log_odds, pairwise_costs):
    """Return the energies of `masks` [..., H, W] in one problem."""
    right = (masks.diff(dim=-1).abs() * pairwise_costs[0, :, :-1]).sum((-2, -1))
    lower = (masks.diff(dim=-2).abs() * pairwise_costs[1, :-1]).sum((-2, -1))
    return right + lower - (masks * log_odds[0]).sum((-2, -1))


@pytest.mark.parametrize("smoothness", [0.0, 0.5, 2.0])
@pytest.mark.parametrize("shape", [(3, 4), (6, 2)])
def test_cut_has_the_minimum_energy_of_all_masks(smoothness, shape, device):
    log_odds, pairwise_costs = make_problems(20, *shape, device, smoothness)
    all_masks = (torch.arange(2**12)[:, None] >> torch.arange(12) & 1).view(-1, *shape).float().to(device)
    masks = GraphCutSolver()(log_odds, pairwise_costs, min_component_ratio=0)
    assert (masks.shape, masks.device) == (log_odds.shape, log_odds.device)
    for mask, *problem in zip(masks, log_odds, pairwise_costs, strict=True):
        assert_close(
            compute_energies(mask[0], *problem), compute_energies(all_masks, *problem).min(), atol=1e-2, rtol=0
        )


def make_smooth_terms(unary_weight):
    """Return terms [4, 3, 70, 90] whose log-odds have large regions of one sign."""
    noise, pairwise_costs = make_problems(4, 70, 90, "cpu", smoothness=4.0)
    return torch.cat([unary_weight * (20 * blur_gaussian(noise, 6.0) + noise), pairwise_costs], 1).half()


@pytest.mark.parametrize("unary_weight", [2.0, 0.3])
def test_tensor_solver_reaches_the_optimum_of_pymaxflow(unary_weight, device):
    terms = make_smooth_terms(unary_weight)
    expected = GraphCutSolver()(terms[:, :1], terms[:, 1:], 0)[:, 0].bool()
    masks = solve_tensor_cut(terms.to(device)).cpu()
    assert 0.1 < expected.float().mean() < 0.9
    assert (masks != expected).float().mean() < 0.005
    excess = compute_cut_energy(masks, terms.double()) - compute_cut_energy(expected, terms.double())
    assert -1e-6 <= excess.min() <= excess.max() <= GAP_PER_PIXEL * masks[0].numel()


def test_tensor_solver_matches_its_plain_form_in_any_batch(device):
    """On CUDA this compares the Triton kernel."""
    terms = make_smooth_terms(1.0).to(device)
    masks = solve_tensor_cut(terms)
    assert (masks != solve_primal_dual(terms)).float().mean() < 1e-3
    assert solve_tensor_cut(terms[2:3]).equal(masks[2:3])


def test_worker_processes_give_the_same_cuts_in_order():
    problems = make_problems(5, 24, 32, "cpu")
    assert GraphCutSolver(2)(*problems, 0.1).equal(GraphCutSolver()(*problems, 0.1))


def test_threads_share_one_worker_pool():
    problems = make_problems(4, 8, 8, "cpu")
    solver = GraphCutSolver(2)
    solver(*problems, 0)
    workers = set(multiprocessing.active_children())
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda _: solver(*problems, 0), range(6)))
        assert len(workers) >= 2
        assert set(multiprocessing.active_children()) <= workers


def test_small_components_are_removed_and_an_empty_mask_stays_empty(device):
    log_odds = -torch.ones(2, 1, 20, 30, device=device)
    log_odds[0, 0, :10, :10] = log_odds[0, 0, 15:, 15:20] = log_odds[0, 0, :2, 28:] = 1
    masks = GraphCutSolver()(log_odds, torch.zeros(2, 2, 20, 30, device=device), min_component_ratio=0.1)
    assert masks.sum((1, 2, 3)).tolist() == [100 + 25, 0]
