import torch
from torch.testing import assert_close

from hcm_torch.features.whitening import EIGENVALUE_FLOOR, KERNEL_SIZE, BackgroundStatistics

CENTER = KERNEL_SIZE // 2


def make_noise(channel_count, device):
    return torch.randn(4, channel_count, 160, 160, generator=torch.Generator().manual_seed(0)).to(device)


def fit_statistics(cells, orientation_count=1, valid_mask=None):
    valid_mask = torch.ones_like(cells[:, 0], dtype=torch.bool) if valid_mask is None else valid_mask
    return BackgroundStatistics.fit(cells, valid_mask, orientation_count, cells.shape[1])


def test_mean_averages_mirrored_orientations_and_ignores_invalid_cells(device):
    cells = torch.tensor([1.0, 2, 3, 6, 9], device=device).view(1, 5, 1, 1).repeat(1, 1, 8, 8)
    cells[..., 6:] = 1000
    statistics = fit_statistics(cells, orientation_count=4, valid_mask=cells[:, 0] < 1000)
    assert statistics.mean.flatten().tolist() == [1, 4, 3, 4, 9]  # Mirroring swaps 45° and 135°.


def test_filter_is_regularized_inverse_square_root_of_channel_covariance(device):
    # Two equal channels of unit white noise have the eigenvalues 2 and 0, along (1, 1) and (1, -1).
    sum_gain = (2 + EIGENVALUE_FLOOR) ** -0.5
    difference_gain = EIGENVALUE_FLOOR**-0.5
    expected = torch.zeros(2, 2, KERNEL_SIZE, KERNEL_SIZE)
    expected[..., CENTER, CENTER] = (sum_gain + difference_gain * torch.tensor([[1, -1], [-1, 1]])) / 2
    statistics = fit_statistics(make_noise(1, device).repeat(1, 2, 1, 1))
    assert_close(statistics.whitening_filter.cpu(), expected, atol=0.04, rtol=0)


def test_whitening_reduces_spatial_correlation(device):
    def compute_horizontal_correlation(cells):
        return float((cells[..., 1:] * cells[..., :-1]).mean() / cells.square().mean())

    noise = make_noise(1, device)
    cells = noise + noise.roll(1, -1)
    statistics = fit_statistics(cells)
    assert compute_horizontal_correlation(cells) > 0.49
    assert abs(compute_horizontal_correlation(statistics.whiten_cells(cells - statistics.mean))) < 0.3


def test_constant_cells_give_finite_filter(device):
    assert fit_statistics(torch.ones(1, 2, 8, 8, device=device)).whitening_filter.isfinite().all()
