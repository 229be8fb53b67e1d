"""Windows of an image: the tiles in which small objects are searched, and the crops in which they are parsed.

Lengths are in image coordinates, whose unit is the image's longer side. Worker processes use this module.
"""

import math
from dataclasses import dataclass
from itertools import count

import numpy as np

from hcm_torch.data.image_io import DecodedImage
from hcm_torch.features.resized_image import ResizedImage

WINDOW_SIDE = 400  # pixels of the square to which an image or a window is resized
MIN_PRIMARY_LENGTH = 0.2  # of the objects that the primary search, on the whole image, covers
LEVEL_RATIO = 2**0.25  # between the object lengths of consecutive pyramid levels
TILE_LEVEL_COUNT = 3  # levels below MIN_PRIMARY_LENGTH, relative to the tile, that a tile can cover
DEFAULT_MIN_LENGTH = 1 / 12
DEFAULT_MIN_PIXELS = 120
PIXELS_PER_OBJECT = 125  # along the smallest object in a decoded image, if the file has that many
MIN_DECODED_SIDE = 1280


@dataclass(frozen=True)
class Window:
    """A rectangle of an image, resized. Its own coordinates have its longer side as their unit."""

    image: ResizedImage
    to_image: np.ndarray  # [2, 3] from the window's coordinates to the image's


@dataclass(frozen=True)
class Tile:
    """A window in which small objects are searched."""

    window: Window
    core: tuple[float, float, float, float]  # left, top, right, bottom of the object centers that belong to this tile
    level_count: int  # of the `TILE_LEVEL_COUNT` levels, largest objects first, that the image's minimum length needs


@dataclass(frozen=True)
class SearchImage:
    """An image at each resolution that detection needs."""

    decoded: DecodedImage
    resized: ResizedImage
    tiles: tuple[Tile, ...]
    min_length: float  # of the objects that are searched

    @classmethod
    def from_image(cls, image: DecodedImage, smallest: float | None) -> "SearchImage":
        """Prepare `image` for `search.smallest`. If that is None, the image's resolution decides."""
        resized = ResizedImage.from_image(image, WINDOW_SIDE)
        min_length = smallest or min(
            max(DEFAULT_MIN_LENGTH, DEFAULT_MIN_PIXELS / max(image.width, image.height)), MIN_PRIMARY_LENGTH
        )
        return cls(image, resized, _make_tiles(image, resized, min_length), min_length)


def get_decoded_side(smallest: float | None) -> int:
    """Return the maximum side at which images are decoded for `search.smallest`."""
    return max(MIN_DECODED_SIDE, round(PIXELS_PER_OBJECT / (smallest or DEFAULT_MIN_LENGTH)))


def _get_extent(image: DecodedImage) -> np.ndarray:
    return np.array([image.width, image.height]) / max(image.width, image.height)


def crop_window(image: DecodedImage, low: np.ndarray, high: np.ndarray) -> Window:
    """Return the part of `image` between the corners `low` and `high` (x, y), rounded outward to at least one pixel."""
    size = np.array(image.pixels.shape[1::-1])
    pixel_size = _get_extent(image) / size
    start = np.clip(np.floor(low / pixel_size), 0, size - 1).astype(int)
    stop = np.clip(np.ceil(high / pixel_size), start + 1, size).astype(int)
    pixels = image.pixels[start[1] : stop[1], start[0] : stop[0]]
    cropped = DecodedImage(image.name, pixels.shape[1], pixels.shape[0], pixels)
    to_image = np.column_stack([np.eye(2) * ((stop - start) * pixel_size).max(), start * pixel_size])
    return Window(ResizedImage.from_image(cropped, WINDOW_SIDE), to_image)


def _divide_axis(length: float, side: float, min_overlap: float) -> list[tuple[float, float, float]]:
    """Return the start, the core's start and the core's stop of the fewest tiles of `side` that cover `length`."""
    tile_count = max(1, math.ceil((length - min_overlap) / (side - min_overlap)))
    starts = np.linspace(0, max(length - side, 0), tile_count)
    bounds = [0, *((starts[:-1] + starts[1:] + side) / 2), length]
    return list(zip(starts, bounds[:-1], bounds[1:], strict=True))


def _make_tiles(image: DecodedImage, resized: ResizedImage, min_length: float) -> tuple[Tile, ...]:
    """Return tiers of tiles down to objects of `min_length`. The first tier is the whole image, `resized`.

    Tiles overlap by the length of their largest object, so each object lies inside the tile whose core has its center.
    """
    width, height = _get_extent(image)
    tiles: list[Tile] = []
    for tier in count():
        side = LEVEL_RATIO ** (-TILE_LEVEL_COUNT * tier)
        max_length = side * MIN_PRIMARY_LENGTH / math.sqrt(LEVEL_RATIO)
        if max_length <= min_length:
            break
        level_count = min(math.ceil(math.log(max_length / min_length, LEVEL_RATIO)), TILE_LEVEL_COUNT)
        for top, core_top, core_bottom in _divide_axis(height, side, max_length):
            for left, core_left, core_right in _divide_axis(width, side, max_length):
                corner = np.array([left, top])
                window = crop_window(image, corner, corner + side) if tier else Window(resized, np.eye(2, 3))
                tiles.append(Tile(window, (core_left, core_top, core_right, core_bottom), level_count))
    return tuple(tiles)
