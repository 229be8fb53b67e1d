import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from hcm_torch.features.image_batch import WarpedCrops
from hcm_torch.segmentation import color_model
from hcm_torch.segmentation.color_model import ADAPTIVE_BINS, AppearanceModel, ColorConfig, compute_log_ratio


def test_log_ratio_normalizes_histograms_and_adds_uniform_floor(device):
    histograms = torch.tensor([[3.0, 1], [0, 8]], device=device)
    assert_close(compute_log_ratio(histograms, 0.2).tolist(), [math.log(0.85 / 0.1), math.log(0.35 / 1.1)])


@pytest.mark.parametrize(
    "layout",
    [{"region_count": 1}, {"region_count": 2}, {"region_count": 5}, {"band_count": 4, "foreground_global_ratio": 6}],
)
def test_regional_log_odds_match_loop_over_windows(layout, device):
    generator = torch.Generator().manual_seed(0)
    config = ColorConfig(weight=1, texture_weight=0, foreground_bias=0, max_log_odds=100, **layout)
    crops = WarpedCrops(100 * torch.rand(2, 3, 20, 28, generator=generator), torch.ones(2, 1, 20, 28)).to(device)
    foreground = torch.rand(2, 1, 20, 28, generator=generator).round().to(device)

    weights = color_model.compute_class_weights(foreground, crops.valid_mask)
    bins = color_model.compute_adaptive_bins(crops, config)
    one_hot_regions = torch.eye(math.prod(config.region_grid), device=device).view(1, -1, *config.region_grid)
    windows = F.interpolate(one_hot_regions, size=(20, 28), mode="bilinear")[0]
    histograms = [
        color_model.compute_smoothed_histograms(bins, weights * window, ADAPTIVE_BINS, config.histogram_sigma)
        for window in windows
    ]
    pooled = sum(histograms) * config.global_weight / len(windows)
    pooled[:, 0] *= config.foreground_global_ratio
    expected = sum(
        compute_log_ratio(local + pooled, config.uniform_weight).gather(1, bins[:, 0]).view_as(foreground) * window
        for local, window in zip(histograms, windows, strict=True)
    )
    assert_close(AppearanceModel(crops, config).compute_log_odds(foreground), expected, atol=0.02, rtol=0)


def test_bands_separate_an_object_from_a_background_that_has_its_color_at_another_height(device):
    color = torch.zeros(1, 3, 48, 48, device=device)
    color[:, 0, :24] = 80
    color[:, 0, 24:] = 20
    foreground = torch.zeros_like(color[:, :1])
    foreground[..., 4:20, 16:32] = 1
    color[:, :1].masked_fill_(foreground > 0, 20)
    config = ColorConfig(band_count=12, global_weight=0.1, foreground_bias=0)
    log_odds = AppearanceModel(WarpedCrops(color, torch.ones_like(foreground)), config).compute_log_odds(foreground)
    assert log_odds[0, 0, 12, 24] > log_odds[0, 0, 36, 24] + 2
