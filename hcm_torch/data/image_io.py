"""The image reader: files, PIL images, arrays and tensors become 8-bit RGB pixels in the displayed orientation."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, Union

import numpy as np
from PIL import Image

from hcm_torch.data.conversion import convert_array_to_image, convert_samples_to_image, convert_to_rgb_or_gray
from hcm_torch.data.file_discovery import find_images
from hcm_torch.data.high_bit_depth import Raster, read_high_bit_depth
from hcm_torch.data.image_file import ImageFile, check_size, guard_decoding, open_image, open_stream
from hcm_torch.data.orientation import get_orientation, orient_image, orient_point, orient_size
from hcm_torch.data.resizing import Box, downscale_image, fit_size
from hcm_torch.errors import PhotoError

if TYPE_CHECKING:
    import torch

_MP_ENTRY_TAG = 0xB002  # The list of images in a Multi-Picture Format JPEG.


@dataclass(frozen=True)
class DecodedImage:
    """A decoded image. `width` and `height` are its full displayed size; `pixels` may be downscaled."""

    name: str
    width: int
    height: int
    pixels: np.ndarray  # [h, w, 3] uint8
    warnings: tuple[str, ...] = ()  # Messages that name the file and its content that was not decoded.


ImageSource: TypeAlias = Union[str, os.PathLike[str], Image.Image, np.ndarray, "torch.Tensor", DecodedImage]


def read_image(source: ImageSource, max_side: int | None = None) -> DecodedImage:
    """Decode `source`, downscaled so that its longer side is at most `max_side`. Raises PhotoError.

    The pixels share no memory with an array, tensor or PIL image. Of a PIL image, the current frame is read.
    """
    if isinstance(source, DecodedImage):
        if max_side is None or max(source.pixels.shape[:2]) <= max_side:
            return source
        image = Image.fromarray(source.pixels)
        size = fit_size((source.width, source.height), max_side)
        return replace(source, pixels=downscale_image(image, (0, 0, *image.size), size))
    if isinstance(source, str | os.PathLike):
        return decode_image(source, get_source_name(source), max_side)
    with guard_decoding(""):
        if not isinstance(source, Image.Image) and not _is_array(source):
            raise TypeError(f"expected a path, a PIL image, an array or a tensor, got {type(source).__name__}")
        image = source if isinstance(source, Image.Image) else convert_array_to_image(source)
        check_size(*image.size)
        stream = getattr(image, "fp", None) if getattr(image, "tile", None) else None  # Set until Pillow decodes it.
        if stream and (raster := read_high_bit_depth(stream, image.tell())):
            image = _convert_raster(raster)
        return _convert_image(image, "", max_side)


def decode_image(file: ImageFile, name: str, max_side: int | None = None) -> DecodedImage:
    """Decode the first frame of a path or a binary stream, as `read_image` does. `name` appears in messages."""
    with open_stream(file, name) as stream:
        if raster := read_high_bit_depth(stream):
            decoded = _convert_image(_convert_raster(raster), name, max_side)
            return replace(decoded, warnings=_format_warnings(name, raster.frame_count, raster.skipped_channel_count))
        with open_image(stream, name) as image:
            stored_size = image.size
            draft = None
            if max_side is not None and image.format in ("JPEG", "MPO"):
                draft = image.draft(None, fit_size(stored_size, max_side))  # Decodes at 1/2, 1/4 or 1/8 of the size.
            decoded = _convert_image(image, name, max_side, (stored_size, draft[1]) if draft else None)
            return replace(decoded, warnings=_format_warnings(name, _count_frames(image)))


def read_orientation(file: ImageFile, name: str) -> int:
    """Return the EXIF orientation of an encoded image, 1 to 8. Raises PhotoError."""
    with open_stream(file, name) as stream:
        if raster := read_high_bit_depth(stream):
            return raster.orientation
        with open_image(stream, name) as image:
            return get_orientation(image)


def list_sources(images: ImageSource | Iterable[ImageSource]) -> tuple[list[ImageSource], bool]:
    """Return one image, a directory, a 4-D batch or an iterable as a list, and whether it was a single image.

    In-memory images from a lazy iterable are decoded as they are drawn: it may reuse or close them afterwards.
    """
    if isinstance(images, str | os.PathLike):
        return (list(find_images(Path(images))[0]), False) if os.path.isdir(images) else ([images], True)
    if not isinstance(images, Iterable) or (_is_array(images) and getattr(images, "ndim", 0) in (0, 2, 3)):
        return [images], True  # type: ignore[list-item]
    if isinstance(images, list | tuple) or _is_array(images):
        return list(images), False
    return [_capture_pixels(source) for source in images], False


def get_source_name(source: ImageSource) -> str:
    """Return a file's path, or "" for an image in memory."""
    if isinstance(source, DecodedImage):
        return source.name
    return os.fspath(source) if isinstance(source, str | os.PathLike) else ""


def _is_array(source: object) -> bool:
    return isinstance(source, np.ndarray) or hasattr(source, "detach")  # Recognizes tensors without importing torch.


def _capture_pixels(source: ImageSource) -> ImageSource:
    """Return a source that later changes to `source` do not affect. An invalid one fails again when it is read."""
    if isinstance(source, str | os.PathLike):
        return source
    try:
        return read_image(source)
    except PhotoError:
        if isinstance(source, np.ndarray):
            return source.copy()
        return source.detach().clone() if hasattr(source, "detach") else source


def _convert_raster(raster: Raster) -> Image.Image:
    return orient_image(convert_samples_to_image(raster.samples, raster.white_is_zero), raster.orientation)


def _convert_image(
    image: Image.Image, name: str, max_side: int | None, draft: tuple[tuple[int, int], Box] | None = None
) -> DecodedImage:
    """Convert, orient and downscale `image`.

    For a JPEG decoded at a reduced scale, `draft` holds its full stored size and the box that it covers in `image`,
    whose last row and column are partly padding.
    """
    image.load()
    orientation = get_orientation(image)
    stored_size, box = draft or (image.size, (0, 0, *image.size))
    x0, y0 = orient_point(box[:2], image.size, orientation)
    x1, y1 = orient_point(box[2:], image.size, orientation)
    displayed_box = (min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1))
    displayed_size = orient_size(stored_size, orientation)
    displayed_image = orient_image(convert_to_rgb_or_gray(image), orientation)
    pixels = downscale_image(displayed_image, displayed_box, fit_size(displayed_size, max_side))
    return DecodedImage(name, *displayed_size, pixels)


def _count_frames(image: Image.Image) -> int | None:
    """Count pages and animation frames, but not a JPEG's previews and gain maps. None if later frames are damaged."""
    if multi_picture_info := getattr(image, "mpinfo", None):
        types = [entry["Attribute"]["MPType"] for entry in multi_picture_info[_MP_ENTRY_TAG][1:]]
        return 1 + sum(picture_type.startswith("Multi-Frame") for picture_type in types)
    try:
        return getattr(image, "n_frames", 1)
    except Exception:  # Pillow parses each frame's header, and raises exceptions of many types.
        return None


def _format_warnings(name: str, frame_count: int | None, skipped_channel_count: int = 0) -> tuple[str, ...]:
    warnings = []
    if frame_count is None:
        warnings.append(f"{name}: only the first page or frame was read; the others are damaged and were skipped")
    elif frame_count > 1:
        skipped = "page or frame 2" if frame_count == 2 else f"pages or frames 2 to {frame_count}"
        warnings.append(f"{name}: skipped {skipped} of {frame_count}; save each as a separate file to process it")
    if skipped_channel_count:
        warnings.append(f"{name}: skipped {skipped_channel_count} extra channel(s) that are neither color nor alpha")
    return tuple(warnings)
