import numpy as np
import pytest
import torch
from scipy import ndimage

from hcm_torch.ops.connected_components import remove_small_components


def remove_with_scipy(mask, min_area_ratio):
    labels, _ = ndimage.label(mask)
    areas = np.bincount(labels.flatten())[labels] * mask
    return mask & (areas >= min_area_ratio * areas.max())


@pytest.mark.parametrize("shape", [(3, 40, 50), (2, 1, 9), (2, 9, 1), (1, 1, 1)])
@pytest.mark.parametrize("density", [0.0, 0.3, 0.6, 1.0])
@pytest.mark.parametrize("min_area_ratio", [0.25, 1.0])
def test_remaining_components_match_scipy(shape, density, min_area_ratio, device):
    masks = np.random.default_rng(0).random(shape) < density
    expected = [remove_with_scipy(mask, min_area_ratio) for mask in masks]
    assert np.array_equal(remove_small_components(torch.from_numpy(masks).to(device), min_area_ratio).cpu(), expected)


def test_only_the_area_within_the_regions_counts(device):
    masks = torch.tensor([[1, 1, 1, 1, 0, 1, 1], [1, 1, 1, 1, 0, 0, 1]], device=device).bool()
    regions = torch.arange(7, device=device).expand(2, -1) >= 4
    assert torch.equal(remove_small_components(masks, 0.1, regions), masks & regions)


def test_serpentine_is_one_component(device):
    mask = torch.zeros(30, 201, dtype=torch.bool, device=device)
    mask[:, ::2] = mask[0, 1::4] = mask[-1, 3::4] = True
    assert torch.equal(remove_small_components(mask, 1.0), mask)
