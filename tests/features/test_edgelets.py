"""The edgelet responses of equation 3. A linear ramp has a constant gradient, so its response has a closed form."""

import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from hcm_torch.features.edgelets import (
    EdgeletConfig,
    compute_edge_vectors,
    compute_edgelets,
    subtract_background,
)
from hcm_torch.features.image_batch import WarpedCrops
from hcm_torch.features.rotation import FeatureRotations
from hcm_torch.ops.transforms import make_grid

CONFIG = EdgeletConfig(contrast_floor=2.0, saturation=1.0, orientation_count=8, orientation_bandwidth=1.2)
SIDE = 48
CENTER = SIDE // 4  # index of a response cell that the border does not affect
ADJACENT_GAIN = 0.28937  # (cos 45° - cos 54°) / (1 - cos 54°), one orientation step from the edge


def make_ramps(device, *channel_ramps):
    """Return one crop whose channels are ramps, each given as (slope, direction of its level lines in degrees)."""
    x, y = make_grid((SIDE, SIDE), device).unbind(-1)
    color = torch.zeros(1, 3, SIDE, SIDE, device=device)
    for channel, (slope, degrees) in enumerate(channel_ramps):
        color[0, channel] = slope * (y * math.cos(math.radians(degrees)) - x * math.sin(math.radians(degrees)))
    return WarpedCrops(color, torch.ones_like(color[:, :1]))


def compute_center_response(crops, config=CONFIG):
    return compute_edgelets(crops, config)[0, :, CENTER, CENTER].cpu()


@pytest.mark.parametrize("orientation", range(8))
@pytest.mark.parametrize("sign", [1, -1])
def test_response_peaks_at_edge_orientation_for_either_polarity(orientation, sign, device):
    # contrast = 2² / (2 + 2)² = 1 / 4, and strength = contrast / (contrast + 1) = 0.2.
    expected = 0.2 * torch.tensor([1, ADJACENT_GAIN, 0, 0, 0, 0, 0, ADJACENT_GAIN]).roll(orientation)
    response = compute_center_response(make_ramps(device, (2 * sign, 22.5 * orientation)))
    assert_close(response, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("slope", "expected"), [(0, 0), (0.5, 1 / 26), (6, 9 / 25), (18, 81 / 181)])
def test_strength_saturates_with_contrast(slope, expected, device):
    assert compute_center_response(make_ramps(device, (slope, 0)))[0] == pytest.approx(expected, abs=1e-3)


def test_isotropic_structure_tensor_has_no_response(device):
    assert compute_center_response(make_ramps(device, (5, 0), (5, 90))).max() < 1e-3


@pytest.mark.parametrize(("use_color", "expected"), [(True, 0.2), (False, 0)])
def test_chroma_edge_requires_use_color(use_color, expected, device):
    response = compute_center_response(make_ramps(device, (0, 0), (2, 0)), replace(CONFIG, use_color=use_color))
    assert response[0] == pytest.approx(expected, abs=1e-3)


def test_response_is_zero_outside_valid_mask(device):
    crops = make_ramps(device, (2, 0))
    crops.valid_mask[..., SIDE // 2 :] = 0
    responses = compute_edgelets(crops, CONFIG)[0, 0, CENTER]
    assert responses[: CENTER - 1].min() > 0.15
    assert responses[CENTER + 1 :].max() < 1e-5


def test_background_interpolates_channel_mean_and_local_mean(device):
    responses = torch.tensor([0.8, 0.0], device=device).view(1, 2, 1, 1).expand(1, 2, 8, 8)
    config = replace(CONFIG, background_weight=1.0, local_background_weight=0.25)
    evidence = subtract_background(responses, torch.ones(1, 1, 16, 16, device=device), config)
    # The local mean over both channels is 0.4, so the backgrounds are 0.7 and 0.1.
    assert_close(evidence[0, :, 4, 4].tolist(), [0.1, -0.1], atol=1e-5, rtol=0)


def test_edge_vectors_have_doubled_angles(device):
    vectors = compute_edge_vectors(torch.eye(4, device=device).view(4, 4, 1, 1))
    assert_close(vectors[..., 0, 0].cpu(), torch.tensor([[1.0, 0], [0, 1], [-1, 0], [0, -1]]))


@pytest.mark.parametrize(
    ("degrees", "mirrored", "orientation", "row", "column"),
    [(0, False, 1, 2, 4), (90, False, 3, 4, 2), (0, True, 3, 2, 0), (90, True, 1, 0, 2)],
)
def test_rotation_maps_positions_and_orientation_channels(degrees, mirrored, orientation, row, column, device):
    maps = torch.zeros(1, 5, 5, 5, device=device)
    maps[0, [1, 4], 2, 4] = 1  # Channel 1 is the orientation 45°; channel 4 is not an orientation.
    expected = torch.zeros_like(maps)
    expected[0, [orientation, 4], row, column] = 1
    angles = torch.tensor([math.radians(degrees)], device=device)
    flags = torch.tensor([mirrored], device=device)
    rotated = FeatureRotations.from_angles(angles, flags, *maps.shape[1:3], orientation_count=4).rotate_maps(maps)
    assert_close(rotated[:, 0], expected, atol=1e-3, rtol=0)
