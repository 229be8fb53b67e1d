import pytest
import torch

from hcm_torch.features.objectness import compute_geodesic_distance, compute_objectness, find_border_cells


def make_scene(device):
    """A square of lightness 60 on 20, above a band of 60 that spans the width."""
    color = torch.full((1, 1, 48, 48), 20.0, device=device)
    color[..., 8:20, 8:20] = 60
    color[..., 30:38, :] = 60
    return color


def test_geodesic_distance_is_the_step_into_an_enclosed_region(device):
    color = make_scene(device)
    distance = compute_geodesic_distance(color, find_border_cells(torch.ones_like(color)))[0, 0].cpu()
    assert distance[8:20, 8:20].min() == distance.max() == pytest.approx(39.4, abs=0.2)
    assert distance[20:].max() == 0  # The band is connected to the border.


def test_objectness_is_one_on_the_object_and_minus_one_elsewhere(device):
    color = make_scene(device)
    valid_mask = torch.ones_like(color)
    expected = -torch.ones_like(color)
    expected[..., 8:20, 8:20] = 1
    torch.testing.assert_close(compute_objectness(color, find_border_cells(valid_mask), valid_mask), expected)


def test_region_that_touches_padding_is_background(device):
    color = make_scene(device)
    valid_mask = torch.ones_like(color)
    valid_mask[..., :10] = 0
    assert compute_geodesic_distance(color, find_border_cells(valid_mask)).max() == 0
