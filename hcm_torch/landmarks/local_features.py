"""High-resolution crops of instances, and gradient and color features in windows around their landmarks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from hcm_torch.data.image_io import DecodedImage
from hcm_torch.features.image_batch import RGB_TO_OPPONENT
from hcm_torch.ops.arithmetic import compute_sqrt
from hcm_torch.ops.batch import TensorBatch
from hcm_torch.ops.filters import blur_gaussian, downsample_2x, resize_maps
from hcm_torch.ops.transforms import Size, compose_transforms, make_grid

CELL_SIZES = (4.0, 2.4, 1.4, 0.8, 0.46)  # model pixels per feature cell at each level; a cell has 2 x 2 samples
CROP_RATIO = 1.4  # side of a crop over the longer side of the model's frame
ORIENTATION_COUNT = 6
SIGNED_GRADIENT_WEIGHT = 0.4  # relative to the unsigned orientation channels
COLOR_WEIGHT = 0.15
POOLING_SIGMA = 0.5  # in cells
NORMALIZATION_SIGMA = 3.0  # in cells
WINDOW_CONTRAST_WEIGHT = 0.3  # of a window's mean gradient magnitude in the divisor, relative to the local mean
GRADIENT_FLOOR = 0.1  # in opponent color units
COLOR_FLOOR = 5.0
LOCAL_MEAN_WEIGHT = 0.5  # fraction of its local mean that is subtracted from each gradient channel


@dataclass(frozen=True)
class InstanceCrops(TensorBatch):
    """Square, axis-aligned crops in which all instances have the same size. A crop spans [-1, 1] on both axes."""

    pixels: Tensor  # [view, side, side, 3] uint8; the image's border is replicated
    to_crop: Tensor  # [view, 2, 3] from the instance's frame to the crop
    bounds: Tensor  # [view, 2, 2] the top left and bottom right corners of the part that is inside the image

    @classmethod
    def from_images(cls, images: Sequence[DecodedImage], poses: Tensor, frame: Size) -> "InstanceCrops":
        """Crop each of `images` around `frame` at its affine pose in `poses` [view, 2, 3]."""
        side = round(CROP_RATIO * max(frame) * 2 / CELL_SIZES[-1])
        crops = [_crop_image(*pair, max(frame), side) for pair in zip(images, poses.cpu().numpy(), strict=True)]
        pixels, image_to_crop, bounds = (
            torch.from_numpy(np.stack(arrays)).to(poses.device) for arrays in zip(*crops, strict=True)
        )
        return cls(pixels, compose_transforms(image_to_crop, poses), bounds)

    def build_pyramid(self) -> list[Tensor]:
        """Return opponent colors [view, 3, n, n] with two pixels per cell, for each of `CELL_SIZES`."""
        side = self.pixels.shape[1]
        to_opponent = torch.tensor(RGB_TO_OPPONENT, device=self.pixels.device)
        levels = [(self.pixels.float() @ to_opponent.T).permute(0, 3, 1, 2)]
        for cell_size in CELL_SIZES[-2::-1]:
            level_side = round(side * CELL_SIZES[-1] / cell_size)
            levels.append(resize_maps(levels[-1], (level_side, level_side)))
        return levels[::-1]


def _crop_image(
    image: DecodedImage, pose: np.ndarray, frame_side: int, side: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a crop's pixels [side, side, 3], the map [2, 3] from image coordinates to it, and its bounds [2, 2]."""
    decoded_size = np.array(image.pixels.shape[1::-1])
    pixels_per_unit = decoded_size / (image.width, image.height) * max(image.width, image.height)
    radius = CROP_RATIO * frame_side * math.sqrt(abs(np.linalg.det(pose[:, :2]))) / 2
    start = np.floor((pose[:, 2] - radius) * pixels_per_unit).astype(int)
    stop = np.floor((pose[:, 2] + radius) * pixels_per_unit).astype(int) + 1
    region = image.pixels.take(np.arange(start[1], stop[1]), 0, mode="clip")
    region = region.take(np.arange(start[0], stop[0]), 1, mode="clip")
    pixels = np.asarray(Image.fromarray(region).resize((side, side), Image.Resampling.BILINEAR))
    scale = 2 / (stop - start)
    offset = -start * scale - 1
    image_to_crop = np.column_stack([np.diag(scale * pixels_per_unit), offset])
    bounds = np.stack([offset, decoded_size * scale + offset]).clip(-1, 1)
    return pixels, image_to_crop.astype(np.float32), bounds.astype(np.float32)


def compute_window_features(
    colors: Tensor, crops: InstanceCrops, centers: Tensor, axes: Tensor, cell_count: int
) -> Tensor:
    """Return features [view, point, channel, cell_count, cell_count] of windows in one pyramid level `colors`.

    `centers` [view, point, 2] are in each instance's frame, and the columns of `axes` [view, 2, 2] are the sides of
    one cell there. The channels are contrast-normalized histograms of gradient orientation, rectified lightness
    gradients and local color differences. Gradients outside the image are zero.
    """
    side = 2 * cell_count + 2
    offsets = make_grid((side, side), centers.device, 0.5).flatten(0, 1)
    linear = crops.to_crop[..., :2]
    crop_centers = centers @ linear.mT + crops.to_crop[:, None, :, 2]
    # x and y are separate planes, because arithmetic on a last dimension of size 2 is not vectorized.
    coordinates = crop_centers.mT[..., None] + (linear @ axes @ offsets.T)[:, :, None]  # [view, 2, point, sample]
    is_inside = (coordinates > crops.bounds[:, 0, :, None, None]) & (coordinates < crops.bounds[:, 1, :, None, None])
    valid_mask = (is_inside[:, 0] & is_inside[:, 1]).view(-1, 1, side, side)[..., 1:-1, 1:-1]
    samples = F.grid_sample(colors, coordinates.permute(0, 2, 3, 1), padding_mode="border", align_corners=False)
    windows = samples.transpose(1, 2).reshape(-1, 3, side, side)
    gradient_x = (windows[..., 1:-1, 2:] - windows[..., 1:-1, :-2]) * valid_mask
    gradient_y = (windows[..., 2:, 1:-1] - windows[..., :-2, 1:-1]) * valid_mask
    channels = [_compute_gradient_channels(gradient_x, gradient_y), _compute_color_channels(windows[..., 1:-1, 1:-1])]
    return torch.cat(channels, 1).unflatten(0, centers.shape[:2])


def _compute_gradient_channels(gradient_x: Tensor, gradient_y: Tensor) -> Tensor:
    """Return [window, ORIENTATION_COUNT + 4, h / 2, w / 2] from color gradients [window, 3, h, w]."""
    # The structure tensor as a vector at twice the gradient's angle, rescaled to the gradient's magnitude.
    cosine = (gradient_x.square() - gradient_y.square()).sum(1)
    sine = 2 * (gradient_x * gradient_y).sum(1)
    magnitude = compute_sqrt(cosine.square() + sine.square()).sqrt_()
    planes = torch.stack([cosine / magnitude, sine / magnitude, magnitude], 1)
    angles = torch.arange(ORIENTATION_COUNT, device=planes.device) * (2 * math.pi / ORIENTATION_COUNT)
    cutoff = math.cos(2 * math.pi / ORIENTATION_COUNT)
    tuning = torch.stack([angles.cos(), angles.sin(), torch.full_like(angles, -cutoff)], 1) / (1 - cutoff)
    unsigned = (tuning @ planes.flatten(2)).unflatten(2, planes.shape[2:])
    lightness = torch.stack([gradient_x[:, 0], gradient_y[:, 0]], 1)
    histograms = downsample_2x(torch.cat([unsigned, lightness, -lightness], 1).relu_())
    histograms = blur_gaussian(histograms, POOLING_SIGMA)
    energy = histograms[:, :ORIENTATION_COUNT].sum(1, keepdim=True)
    contrast = blur_gaussian(energy, NORMALIZATION_SIGMA) + WINDOW_CONTRAST_WEIGHT * energy.mean((2, 3), keepdim=True)
    channels = (histograms / (contrast + GRADIENT_FLOOR)).sqrt_()
    channels = channels - LOCAL_MEAN_WEIGHT * blur_gaussian(channels, NORMALIZATION_SIGMA)
    channels[:, ORIENTATION_COUNT:] *= SIGNED_GRADIENT_WEIGHT
    return channels


def _compute_color_channels(windows: Tensor) -> Tensor:
    """Return [window, 3, h / 2, w / 2]: the colors of `windows` [window, 3, h, w], locally standardized."""
    colors = downsample_2x(windows)
    differences = colors - blur_gaussian(colors, NORMALIZATION_SIGMA)
    variance = blur_gaussian(differences.square().sum(1, keepdim=True), NORMALIZATION_SIGMA)
    return differences * (COLOR_WEIGHT * (variance + COLOR_FLOOR**2).rsqrt())
