"""Recognition of a labeled image by its content, which tolerates the re-encoding that labeling tools apply."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from PIL import Image

from hcm_torch.data.image_io import DecodedImage

THUMBNAIL_SIDE = 48
MIN_REGION_SIDE = 192.0  # pixels, so that each thumbnail pixel averages out compression noise
MAX_DIFFERENCE = 8  # 8-bit levels, at any pixel of a thumbnail

Box = tuple[float, float, float, float]  # left, top, right, bottom as fractions of the image's width and height


@dataclass(frozen=True)
class ImageSignature:
    """The size of an image, and grayscale thumbnails of the whole and of the region around its labeled points."""

    size: tuple[int, int]
    thumbnail: np.ndarray  # [THUMBNAIL_SIDE, THUMBNAIL_SIDE]
    region: Box
    region_thumbnail: np.ndarray

    @classmethod
    def from_image(cls, image: DecodedImage, positions: Iterable[tuple[float, float]]) -> "ImageSignature":
        size = (image.width, image.height)
        points = np.clip(list(positions), 0, size)
        padding = np.maximum(MIN_REGION_SIDE - np.ptp(points, axis=0), MIN_REGION_SIDE / 2) / 2
        left, top = ((points.min(0) - padding) / size).clip(0, 1).tolist()
        right, bottom = ((points.max(0) + padding) / size).clip(0, 1).tolist()
        region = (left, top, right, bottom)
        gray = Image.fromarray(image.pixels).convert("L")
        return cls(size, _make_thumbnail(gray), region, _make_thumbnail(gray, region))


def find_matching_signatures(image: DecodedImage, signatures: Iterable[ImageSignature]) -> list[int]:
    """Return the indices of the `signatures` that were computed from `image`, or from another encoding of it."""
    candidates = {index: item for index, item in enumerate(signatures) if item.size == (image.width, image.height)}
    if not candidates:
        return []
    gray = Image.fromarray(image.pixels).convert("L")
    thumbnail = _make_thumbnail(gray)
    return [
        index
        for index, signature in candidates.items()
        if np.abs(thumbnail - signature.thumbnail).max() <= MAX_DIFFERENCE
        and np.abs(_make_thumbnail(gray, signature.region) - signature.region_thumbnail).max() <= MAX_DIFFERENCE
    ]


def _make_thumbnail(gray: Image.Image, region: Box = (0, 0, 1, 1)) -> np.ndarray:
    left, top, right, bottom = region
    box = (left * gray.width, top * gray.height, right * gray.width, bottom * gray.height)
    return np.asarray(gray.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR, box), np.int16)
