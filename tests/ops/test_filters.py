import pytest
import torch
import torch.nn.functional as F
from kornia.filters import spatial_gradient
from torch.testing import assert_close

from hcm_torch.ops.filters import (
    blur_and_downsample,
    blur_binomial,
    blur_gaussian,
    compute_diagonal_derivatives,
    dilate_maps,
    downsample_2x,
    resize_maps,
)


@pytest.fixture
def maps():
    return torch.randn(2, 3, 10, 14, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("radius", [1, 3])
def test_dilation_equals_max_pooling(maps, radius, device):
    assert dilate_maps(maps.to(device), radius).cpu().equal(F.max_pool2d(maps, 2 * radius + 1, 1, radius))


def test_downsampling_equals_average_pooling(maps, device):
    assert_close(downsample_2x(maps.to(device)).cpu(), F.avg_pool2d(maps, 2))


def test_binomial_blur_equals_convolution(maps, device):
    kernel = torch.tensor([[1.0, 2, 1], [2, 4, 2], [1, 2, 1]]).expand(3, 1, 3, 3) / 16
    expected = F.conv2d(F.pad(maps, (1, 1, 1, 1), mode="replicate"), kernel, groups=3)
    assert_close(blur_binomial(maps.to(device)).cpu(), expected)


def test_gaussian_blur_has_gaussian_impulse_response_and_unit_gain(device):
    squared_radius = (torch.arange(-20.0, 21, device=device)[:, None] ** 2) + torch.arange(
        -20.0, 21, device=device
    ) ** 2
    assert_close(
        blur_gaussian((squared_radius == 0).float(), 2.0),
        (-squared_radius / 8).exp() / (8 * torch.pi),
        atol=1e-4,
        rtol=0,
    )
    assert_close(blur_gaussian(torch.ones_like(squared_radius), 2.0), torch.ones_like(squared_radius))


def test_diagonal_derivatives_match_sobel(maps, device):
    along_x, along_y = spatial_gradient(maps, normalized=False).unbind(2)
    first, second = compute_diagonal_derivatives(maps.to(device))
    assert_close(first.cpu(), (along_x + along_y) / 2)
    assert_close(second.cpu(), (along_x - along_y) / 2)


@pytest.mark.parametrize("size", [(3, 5), (31, 40)])
def test_resizing_matches_interpolate(maps, size, device):
    expected = F.interpolate(maps, size, mode="bilinear", antialias=size[1] < maps.shape[3])
    assert_close(resize_maps(maps.to(device), size).cpu(), expected)


def test_fused_blur_and_downsample_equals_composition(maps, device):
    assert_close(blur_and_downsample(maps.to(device)).cpu(), downsample_2x(blur_binomial(maps)))


def test_3d_gaussian_blur_is_separable(device):
    impulse = torch.zeros(9, 7, 11, device=device)
    impulse[4, 3, 5] = 1
    plane = blur_gaussian(impulse[4], 0.5)
    depth = blur_gaussian(impulse[:, 3], 0.5).sum(1)
    assert_close(blur_gaussian(impulse, 0.5, 3), depth[:, None, None] * plane, atol=1e-5, rtol=0)


def test_reduction_to_one_cell_is_a_weighted_mean(device):
    ramp = torch.arange(96.0, device=device).expand(2, 1, 96, 96)
    assert_close(resize_maps(ramp, (1, 1)).flatten().tolist(), [47.5, 47.5], atol=1e-3, rtol=0)
