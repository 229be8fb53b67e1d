import torch
from hypothesis import given
from hypothesis import strategies as st

from hcm_torch.ops.nms import select_first_kept, suppress_non_maxima


def run_greedy_nms(conflicts, valid_mask):
    kept = []
    for index in range(len(valid_mask)):
        if valid_mask[index] and not any(conflicts[better, index] for better in kept):
            kept.append(index)
    return kept


def make_random_case(seed, count, density):
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(3, count, count, generator=generator) < density, torch.rand(3, count, generator=generator) < 0.8


@given(st.integers(0, 10_000), st.integers(1, 16), st.floats(0, 1))
def test_converged_result_equals_greedy_nms(seed, count, density):
    conflicts, valid_mask = make_random_case(seed, count, density)
    for keep, *case in zip(
        suppress_non_maxima(conflicts, valid_mask, iteration_count=count), conflicts, valid_mask, strict=True
    ):
        assert keep.nonzero()[:, 0].tolist() == run_greedy_nms(*case)


@given(st.integers(0, 10_000), st.integers(0, 3))
def test_any_iteration_count_keeps_best_candidate_and_no_conflicting_pair(seed, iteration_count):
    conflicts, valid_mask = make_random_case(seed, 30, 0.1)
    keep = suppress_non_maxima(conflicts, valid_mask, iteration_count)
    assert not (conflicts.triu(1) & keep[:, None] & keep[:, :, None]).any()
    assert not (keep & ~valid_mask).any()
    assert keep.int().argmax(1).equal(valid_mask.int().argmax(1))


def test_suppressed_candidate_does_not_suppress(device):
    index = torch.arange(7, device=device)
    neighbors = (index[:, None] - index).abs() <= 1
    assert suppress_non_maxima(neighbors, index >= 0).nonzero()[:, 0].tolist() == [0, 2, 4, 6]


def test_selection_pads_with_suppressed_indices_in_order(device):
    assert select_first_kept(torch.tensor([False, True, False, True, False], device=device), 4).tolist() == [1, 3, 0, 2]
