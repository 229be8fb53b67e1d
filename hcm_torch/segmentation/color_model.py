"""Histogram models of the foreground's and the background's colors and textures."""

import math
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from hcm_torch.features.image_batch import WarpedCrops
from hcm_torch.ops.batch import compute_histogram
from hcm_torch.ops.filters import blur_binomial, blur_gaussian
from hcm_torch.ops.transfer import get_constant, upload_tensor
from hcm_torch.ops.transforms import Size, get_size

ADAPTIVE_BINS = (14, 10, 10)  # lightness and two chroma axes
CLASS_BINS = (5, 10, 10)
CLASS_BIN_COUNT = math.prod(CLASS_BINS)
TEXTURE_BINS = (6, 10)  # lightness and roughness
MAX_DENSE_PIXEL_COUNT = 20_000  # of a crop; a larger one is fitted to every second row and column


@dataclass(frozen=True)
class ColorConfig:
    """Constants of the color model. A model stores the values that it was learned with."""

    weight: float = 1.0  # of the image's own color and texture log-odds
    gray_weight: float = 1.0  # a further factor in a gray crop
    region_count: int = 3  # windows with their own histograms, along each side of the frame
    band_count: int = 0  # horizontal bands that replace those windows, unless it is 0
    foreground_bias: float = 0.18  # log-odds
    texture_weight: float = 0.1  # relative to color
    max_log_odds: float = 4.2  # from color
    gamma: float = 0.83  # applied to lightness
    lightness_offset: float = 24.0  # added to lightness before the chroma axes are divided by it
    min_color_std: float = 2.4  # regularizes the normalization of each color axis
    roughness_weight: float = 1.3  # of the roughness that replaces a chroma axis in a gray image
    texture_sigma: float = 0.02  # of the roughness window, as a fraction of the crop's width
    bin_span: float = 2.2  # standard deviations on either side of the mean that the bins cover
    histogram_sigma: float = 0.65  # in bins
    uniform_weight: float = 0.02  # of the uniform distribution that is added to a histogram
    global_weight: float = 0.5  # of the whole crop's histogram in a region's
    foreground_global_ratio: float = 1.0  # a further factor for the foreground

    @property
    def region_grid(self) -> Size:
        """The numbers of rows and columns of windows."""
        return (self.band_count, 1) if self.band_count else (self.region_count, self.region_count)


def _quantize_coordinates(coordinates: Tensor, bin_counts: tuple[int, ...]) -> Tensor:
    """Return the flat bin indices [view, 1, pixel] of `coordinates` [view, axis, H, W], which are overwritten.

    The bins span -1 to 1.
    """
    half_counts = get_constant(tuple(count / 2 for count in bin_counts), coordinates.device)[:, None, None]
    indices, *others = coordinates.clamp_(-1, 1 - 1e-5).add_(1).mul_(half_counts).floor_().split(1, 1)
    for other, count in zip(others, bin_counts[1:], strict=True):
        indices = other.add(indices, alpha=count)
    return indices.flatten(2).long()


def _normalize_shading(color: Tensor, config: ColorConfig) -> Tensor:
    """Apply the gamma to lightness, and divide chroma by lightness so that it varies less with illumination."""
    lightness, chroma = color.split((1, 2), 1)
    illumination = (lightness + config.lightness_offset).div_(50 + config.lightness_offset)
    # The logarithm and the exponential are several times as fast as `pow` on the CPU.
    log_lightness = lightness.clamp_min(1e-10).log_()
    log_lightness = log_lightness.lerp_(get_constant((math.log(100),), color.device), 1 - config.gamma)
    return torch.cat([log_lightness.exp_(), chroma / illumination], 1)


def _estimate_moments(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and variance [view, channel, 1, 1] of every fourth row and column of `maps`."""
    variance, mean = torch.var_mean(maps[..., ::4, ::4], (2, 3), correction=0, keepdim=True)
    return mean, variance


def _compute_roughness(crops: WarpedCrops, sigma: float) -> Tensor:
    """Return [view, 1, H, W]: the log of the mean absolute high-pass lightness within `sigma` pixels."""
    lightness = crops.color[:, :1]
    return (blur_gaussian((lightness - blur_binomial(lightness)).abs(), sigma) + 0.15).log()


def compute_adaptive_bins(crops: WarpedCrops, config: ColorConfig) -> Tensor:
    """Return bins [view, 1, pixel] that span each crop's colors. In a gray crop, roughness replaces a chroma axis."""
    color = _normalize_shading(crops.color, config)
    mean, variance = _estimate_moments(color)
    color.sub_(mean).div_((variance + config.min_color_std**2).sqrt_())
    grayness = torch.rsub(variance[:, 1:].sum(1, keepdim=True), 1, alpha=config.min_color_std**-2).relu_()
    if grayness.is_cuda or grayness.any():
        roughness = _compute_roughness(crops, config.texture_sigma * color.shape[3])
        mean, variance = _estimate_moments(roughness)
        color[:, 1:2].addcmul_(roughness - mean, grayness / (variance + 1e-3).sqrt(), value=config.roughness_weight)
    return _quantize_coordinates(color.div_(config.bin_span), ADAPTIVE_BINS)


def compute_class_bins(crops: WarpedCrops, config: ColorConfig) -> Tensor:
    """Return bins [view, 1, pixel] that denote the same color in every image."""
    color = _normalize_shading(crops.color, config)
    chroma = color[:, 1:]
    return _quantize_coordinates(torch.cat([color[:, :1] / 50 - 1, chroma / (chroma.abs() + 25)], 1), CLASS_BINS)


def compute_colorfulness(crops: WarpedCrops, config: ColorConfig) -> Tensor:
    """Return [view, 1, 1, 1]: 0 for a gray crop, rising to 1 with the variance of its chroma."""
    chroma_variance = _estimate_moments(crops.color[:, 1:])[1].sum(1, keepdim=True)
    return (chroma_variance / config.min_color_std**2).clamp_max(1)


def compute_class_log_odds(crops: WarpedCrops, table: Tensor, config: ColorConfig) -> Tensor:
    """Return [view, 1, H, W]: `table` [bin] at each pixel's class bin, fading to 0 in a gray crop."""
    log_odds = table.take(compute_class_bins(crops, config)).view_as(crops.valid_mask)
    return log_odds * compute_colorfulness(crops, config)


def compute_texture_bins(crops: WarpedCrops) -> Tensor:
    """Return bins [view, 1, pixel] of lightness and roughness."""
    coordinates = torch.cat([crops.color[:, :1] / 50 - 1, _compute_roughness(crops, 0.7) / 2], 1)
    return _quantize_coordinates(coordinates, TEXTURE_BINS)


def compute_smoothed_histograms(bins: Tensor, weights: Tensor, bin_counts: tuple[int, ...], sigma: float) -> Tensor:
    """Return histograms [view, k, bin] of `bins` under `weights` [view, k, H, W], blurred by `sigma` bins."""
    counts = compute_histogram(bins, weights.flatten(2), math.prod(bin_counts))
    return blur_gaussian(counts.unflatten(-1, bin_counts), sigma, len(bin_counts)).flatten(2)


def normalize_histograms(histograms: Tensor) -> Tensor:
    return histograms / histograms.sum(-1, keepdim=True).clamp_min(1e-3)


def compute_log_ratio(histograms: Tensor, uniform_weight: float) -> Tensor:
    """Return the log-likelihood ratio [..., bin] of foreground and background `histograms` [..., 2, bin]."""
    log_likelihoods = (normalize_histograms(histograms) + uniform_weight / histograms.shape[-1]).log()
    return log_likelihoods[..., 0, :] - log_likelihoods[..., 1, :]


def compute_class_weights(foreground: Tensor, valid_mask: Tensor) -> Tensor:
    """Return each pixel's weight [view, 2, H, W] as foreground and as background; uncertain pixels weigh less."""
    return torch.cat([foreground, 1 - foreground], 1).square_() * valid_mask


def compute_color_separation(crops: WarpedCrops, foreground: Tensor, config: ColorConfig) -> Tensor:
    """Return [view] the total variation distance between the colors of `foreground` [view, 1, H, W] and the rest.

    It is multiplied by the fraction of the foreground that is inside the image.
    """
    bins = compute_adaptive_bins(crops, config)
    weights = compute_class_weights(foreground, crops.valid_mask)
    histograms = normalize_histograms(compute_smoothed_histograms(bins, weights, ADAPTIVE_BINS, config.histogram_sigma))
    visible_fraction = (foreground * crops.valid_mask).sum((1, 2, 3)) / foreground.sum((1, 2, 3)).clamp_min(1)
    return (histograms[:, 0] - histograms[:, 1]).abs().sum(-1) / 2 * visible_fraction


def _compute_window_weights(length: int, count: int) -> tuple[Tensor, Tensor]:
    """Return the indices and weights [min(count, 2), length] of the `count` triangular windows over each pixel."""
    position = ((torch.arange(length) + 0.5) * (count / length) - 0.5).clamp(0, count - 1)
    index = position.floor().clamp_max(max(count - 2, 0)) + torch.arange(min(count, 2))[:, None]
    return index.long(), 1 - (index - position).abs()


@lru_cache(maxsize=32)
def _get_region_tables(size: Size, grid: Size, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the weights [corner, pixel] of the regions over each pixel, and the first bin of each one's histogram."""
    (rows, row_weights), (columns, column_weights) = map(_compute_window_weights, size, grid)
    weights = torch.kron(row_weights, column_weights)
    offsets = (rows[:, None, :, None] * grid[1] + columns[:, None]).view_as(weights) * math.prod(ADAPTIVE_BINS)
    return upload_tensor(weights, device), upload_tensor(offsets, device)


class AppearanceModel:
    """Color histograms of overlapping regions of each crop, and texture histograms of the whole crop."""

    def __init__(self, crops: WarpedCrops, config: ColorConfig) -> None:
        self.config = config
        self.size = height, width = get_size(crops.color)
        self.sample_step = 1 if height * width <= MAX_DENSE_PIXEL_COUNT else 2
        self.region_weights, region_offsets = _get_region_tables(self.size, config.region_grid, crops.color.device)
        self.color_bins = compute_adaptive_bins(crops, config) + region_offsets  # [view, corner, pixel]
        self.texture_bins = compute_texture_bins(crops) if config.texture_weight else None
        self.weight: Tensor | float = config.weight
        if config.gray_weight != 1:
            colorfulness = compute_colorfulness(crops, config)
            self.weight = config.weight * (config.gray_weight + (1 - config.gray_weight) * colorfulness)
        self.sampled_valid_mask = self._sample_pixels(crops.valid_mask.flatten(2))
        self.sampled_region_weights = self._sample_pixels(self.region_weights).flatten(1)
        self.sampled_color_bins = self._sample_pixels(self.color_bins).flatten(1)[:, None]

    def _sample_pixels(self, values: Tensor) -> Tensor:
        """Return [..., h, w]: `values` [..., pixel] at the pixels to which the histograms are fitted."""
        return values.unflatten(-1, self.size)[..., :: self.sample_step, :: self.sample_step]

    def _compute_color_log_odds(self, class_weights: Tensor) -> Tensor:
        config = self.config
        region_count = math.prod(config.region_grid)
        weights = (class_weights.flatten(2)[:, :, None] * self.sampled_region_weights).flatten(2)
        counts = compute_histogram(self.sampled_color_bins, weights, region_count * math.prod(ADAPTIVE_BINS))
        counts = counts.unflatten(-1, (region_count, *ADAPTIVE_BINS))
        local = blur_gaussian(counts, config.histogram_sigma, len(ADAPTIVE_BINS)).flatten(3).transpose(1, 2)
        ratios = get_constant(((config.foreground_global_ratio,), (1.0,)), local.device)
        pooled = local.addcmul(local.sum(1, keepdim=True), ratios, value=config.global_weight / region_count)
        tables = compute_log_ratio(pooled, config.uniform_weight)
        log_odds = tables.flatten(1).gather(1, self.color_bins.flatten(1)).view_as(self.color_bins)
        return log_odds.mul_(self.region_weights).sum(1).view(-1, 1, *self.size)

    def compute_log_odds(self, foreground: Tensor) -> Tensor:
        """Return foreground log-odds [view, 1, H, W] under histograms fitted to the soft mask `foreground`."""
        config = self.config
        class_weights = compute_class_weights(self._sample_pixels(foreground.flatten(2)), self.sampled_valid_mask)
        log_odds = self._compute_color_log_odds(class_weights).clamp_(-config.max_log_odds, config.max_log_odds)
        if self.texture_bins is not None:
            sampled_bins = self._sample_pixels(self.texture_bins).flatten(2)
            histograms = compute_smoothed_histograms(sampled_bins, class_weights, TEXTURE_BINS, 0.6)
            texture = compute_log_ratio(histograms, config.uniform_weight).gather(1, self.texture_bins[:, 0])
            log_odds.add_(texture.view_as(log_odds), alpha=config.texture_weight)
        return log_odds.mul_(self.weight).add_(config.foreground_bias)
