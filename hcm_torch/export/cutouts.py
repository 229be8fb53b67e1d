"""Images of each detection: masked cutouts, and crops aligned to the model's frame."""

import math
from pathlib import Path

import numpy as np
from PIL import Image

from hcm_torch.data.image_io import ImageSource, read_image
from hcm_torch.files import write_atomically
from hcm_torch.results import Result

CROP_SIZE = 512  # pixels along a crop's longer side
CROP_MARGIN = 0.1  # around the model's frame, as a fraction of its longer side, for articulated parts


def write_cutouts(result: Result, source: ImageSource, output_directory: Path, mask_name: str) -> list[Path]:
    """Write `cutouts/NAME_ID.png` for each detection: RGBA at the image's resolution, zero outside its mask."""
    if not result.detections:
        return []
    from scipy.ndimage import find_objects

    pixels = read_image(source).pixels
    if pixels.shape[:2] != result.instances.shape:  # `source` is a downsampled copy
        pixels = np.asarray(Image.fromarray(pixels).resize((result.width, result.height)))
    paths = []
    for instance_id, window in enumerate(find_objects(result.instances), 1):
        if window is not None:
            mask = result.instances[window] == instance_id
            rgba = np.dstack([pixels[window], np.full(mask.shape, 255, np.uint8)])
            cutout = Image.fromarray(rgba * mask[..., None])  # transparent pixels must not retain the background
            paths.append(_save_png(cutout, output_directory / "cutouts", mask_name, instance_id))
    return paths


def write_crops(result: Result, source: ImageSource, output_directory: Path, mask_name: str) -> list[Path]:
    """Write `crops/NAME_ID.png` for each detection, warped into the model's frame. All crops have the same size."""
    if not result.detections:
        return []
    frame_height, frame_width = result.structure.silhouette.shape
    margin = CROP_MARGIN * max(frame_width, frame_height)
    step = (max(frame_width, frame_height) + 2 * margin) / CROP_SIZE  # model pixels per crop pixel
    size = round((frame_width + 2 * margin) / step), round((frame_height + 2 * margin) / step)
    crop_to_model = np.array([[step, 0, -margin], [0, step, -margin], [0, 0, 1]])
    transforms = [detection.to_photo @ crop_to_model for detection in result.detections]
    min_stride = min(math.hypot(*transform[:, 0]) for transform in transforms)  # image pixels per crop pixel
    image = Image.fromarray(read_image(source, math.ceil(max(result.width, result.height) / min_stride)).pixels)
    decode_scale = np.array([[image.width / result.width], [image.height / result.height]])
    return [
        _save_png(_warp_image(image, transform * decode_scale, size), output_directory / "crops", mask_name, index)
        for index, transform in enumerate(transforms, 1)
    ]


def _warp_image(image: Image.Image, crop_to_image: np.ndarray, size: tuple[int, int]) -> Image.Image:
    """Sample a crop of `size` from `image` through the similarity `crop_to_image` [2, 3], with antialiasing.

    Pillow's affine warp does not low-pass filter, so the covered region is first resized to the crop's resolution.
    """
    stride = math.hypot(*crop_to_image[:, 0])
    corners = crop_to_image @ [[0, size[0], 0, size[0]], [0, 0, size[1], size[1]], [1, 1, 1, 1]]  # [2, corner]
    start = np.maximum(corners.min(1), 0)
    end = np.minimum(corners.max(1), image.size)
    if stride > 1 and (end > start).all():
        region_size = np.ceil((end - start) / stride).astype(int)
        image = image.resize(region_size.tolist(), box=(start[0], start[1], end[0], end[1]))
        crop_to_region = np.column_stack([crop_to_image[:, :2], crop_to_image[:, 2] - start])
        crop_to_image = crop_to_region * (region_size / (end - start))[:, None]
    return image.transform(size, Image.Transform.AFFINE, crop_to_image.ravel().tolist(), Image.Resampling.BICUBIC)


def _save_png(image: Image.Image, directory: Path, mask_name: str, instance_id: int) -> Path:
    path = directory / f"{mask_name.removesuffix('.png')}_{instance_id}.png"
    with write_atomically(path) as temporary_path:
        image.save(temporary_path, "PNG", compress_level=1)
    return path
