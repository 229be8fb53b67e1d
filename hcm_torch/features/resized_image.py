"""Images of one size, on the host. Worker processes use this module; it does not import torch."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from hcm_torch.data.image_io import DecodedImage
from hcm_torch.features.padding import fill_padding, find_content_transform


@dataclass(frozen=True)
class ResizedImage:
    """An image stretched to a square, so that images of all shapes can be stacked."""

    pixels: np.ndarray  # [side, side, 3] uint8
    size: tuple[int, int]  # width and height of the original
    to_content: np.ndarray | None = None  # [2, 3] from `find_content_transform`; None without padding

    @classmethod
    def from_image(cls, image: DecodedImage, side: int) -> "ResizedImage":
        """Resize `image`, and replace any padding by the nearest content."""
        pixels = np.asarray(Image.fromarray(image.pixels).resize((side, side), Image.Resampling.BILINEAR))
        size = (image.width, image.height)
        to_content = find_content_transform(pixels, size)
        return cls(pixels if to_content is None else fill_padding(pixels, size, to_content), size, to_content)
