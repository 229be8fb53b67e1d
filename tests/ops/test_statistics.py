import torch
from torch.testing import assert_close

from hcm_torch.ops.statistics import compute_leave_one_out_mean, compute_weighted_mean


def test_weighted_and_leave_one_out_means(device):
    values = torch.tensor([0.0, 3, 6], device=device)
    weights = torch.tensor([1.0, 1, 2], device=device)
    assert_close(compute_weighted_mean(values, weights).tolist(), [15 / 4])
    assert_close(compute_leave_one_out_mean(values, weights).tolist(), [15 / 3, 12 / 3, 3 / 2])


def test_each_column_of_weights_has_its_own_means(device):
    generator = torch.Generator().manual_seed(0)
    values = torch.rand(4, 3, 5, generator=generator).to(device)
    weights = torch.rand(4, 3, generator=generator).to(device)
    for function in compute_weighted_mean, compute_leave_one_out_mean:
        expected = torch.stack([function(values[:, column], weights[:, column]) for column in range(3)], 1)
        assert_close(function(values, weights), expected)
