"""Downscaling that gives nearly the same pixels for a reduced JPEG decode as for any other format."""

from typing import TypeAlias

import numpy as np
from PIL import Image

Box: TypeAlias = tuple[float, float, float, float]  # left, top, right, bottom


def fit_size(size: tuple[int, int], max_side: int | None) -> tuple[int, int]:
    """Scale (width, height) down, never up, so that the longer side is at most `max_side`."""
    scale = 1 if max_side is None else min(1, max_side / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def downscale_image(image: Image.Image, box: Box, size: tuple[int, int]) -> np.ndarray:
    """Resample `box` of an RGB or gray `image` to (width, height) `size`, as a new uint8 array [height, width, 3].

    A box filter reduces by a power of two, as libjpeg's scaled decoding does; bicubic interpolation does the rest.
    """
    reduction = int(min((box[2] - box[0]) / size[0], (box[3] - box[1]) / size[1]))
    factor = 1 << max(reduction.bit_length() - 1, 0)
    if factor > 1:
        image = image.reduce(factor)
        box = (box[0] / factor, box[1] / factor, box[2] / factor, box[3] / factor)
    if size != image.size or box != (0, 0, *size):
        image = image.resize(size, Image.Resampling.BICUBIC, box)
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))
