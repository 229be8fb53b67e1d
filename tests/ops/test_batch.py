from dataclasses import dataclass

import torch
from torch.testing import assert_close

from hcm_torch.ops.batch import TensorBatch, compute_histogram, compute_soft_iou, gather_batched, select_top_k


@dataclass
class Pair(TensorBatch):
    values: torch.Tensor
    inner: "Pair | None" = None


def test_nested_batches_support_indexing_and_concatenation():
    pair = Pair(torch.arange(4), Pair(torch.arange(4) * 10))
    concatenated = Pair.cat([pair[2:], pair[:1]])
    assert (len(concatenated), concatenated.values.tolist(), concatenated.inner.values.tolist()) == (
        3,
        [2, 3, 0],
        [20, 30, 0],
    )
    assert concatenated.inner.inner is None


def test_top_k_is_stable_for_ties(device):
    scores = torch.zeros(5000, device=device)
    scores[4000] = 1
    assert select_top_k(scores, 4).tolist() == [4000, 0, 1, 2]


def test_gather_selects_rows_per_batch(device):
    values = torch.arange(12, device=device).view(2, 3, 2)
    index = torch.tensor([[2], [0]], device=device)
    assert gather_batched(values, index).tolist() == [[[4, 5]], [[6, 7]]]


def test_histogram_equals_weighted_bincount_in_any_order(device):
    generator = torch.Generator().manual_seed(0)
    bins = torch.randint(7, (5000,), generator=generator)
    weights = torch.rand(5000, generator=generator)
    histogram = compute_histogram(bins.to(device), weights.to(device), 7)
    assert_close(histogram.cpu(), torch.bincount(bins, weights), rtol=2e-3, atol=0)
    assert compute_histogram(bins.flip(0).to(device), weights.flip(0).to(device), 7).equal(histogram)


def test_soft_iou_is_sum_of_minima_over_sum_of_maxima(device):
    first = torch.tensor([[1.0, 0.5, 0], [0, 0, 0]], device=device).view(2, 1, 1, 3)
    second = torch.tensor([[0.5, 1, 0.5], [0, 0, 0]], device=device).view(2, 1, 1, 3)
    assert_close(compute_soft_iou(first, second).tolist(), [1 / 2.5, 0.0])
