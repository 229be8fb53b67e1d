"""Drawing images from what a user passes. Worker processes use this module; it does not import torch."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np

from hcm_torch.data.image_io import DecodedImage, ImageSource, decode_image, get_source_name, list_sources, read_image
from hcm_torch.errors import PhotoError

MAX_BUFFERED_BYTES = 8 << 20  # A larger file or array is decoded and reduced at once, not copied for a worker.


@dataclass(frozen=True)
class EncodedImage:
    """The bytes of an image file."""

    name: str
    content: bytes


@dataclass(frozen=True)
class UnreadableImage:
    name: str
    error: str


CapturedSource: TypeAlias = str | np.ndarray | EncodedImage | DecodedImage | UnreadableImage


def is_lazy_iterable(images: object) -> bool:
    """Whether `images` produces its items on demand, and so can reuse, close or delete each one afterward."""
    is_container = isinstance(images, str | bytes | list | tuple | np.ndarray) or hasattr(images, "detach")
    return isinstance(images, Iterable) and not is_container


def read_source(source: ImageSource | CapturedSource, max_side: int) -> DecodedImage | UnreadableImage:
    """Decode `source` with a longer side of at most `max_side`."""
    if isinstance(source, UnreadableImage):
        return source
    try:
        if isinstance(source, EncodedImage):
            return decode_image(io.BytesIO(source.content), source.name, max_side)
        return read_image(source, max_side)
    except PhotoError as error:
        return UnreadableImage(source.name if isinstance(source, EncodedImage) else get_source_name(source), str(error))


def capture_source(source: ImageSource, max_side: int, is_transient: bool) -> CapturedSource:
    """Return a form of `source` that any thread or process can decode; if `is_transient`, an independent one."""
    if isinstance(source, str | os.PathLike):
        path = os.fspath(source)
        if not is_transient:
            return path
        with suppress(OSError, ValueError):  # `read_source` then names the cause.
            if os.path.getsize(path) <= MAX_BUFFERED_BYTES:
                return EncodedImage(path, Path(path).read_bytes())
    elif isinstance(source, np.ndarray):
        if not is_transient:
            return source
        if source.nbytes <= MAX_BUFFERED_BYTES:
            return source.copy()
    return read_source(source, max_side)


def draw_sources(images: ImageSource | Iterable[ImageSource], max_side: int) -> Iterator[CapturedSource]:
    """Iterate over one image, a directory, a batch or an iterable, and capture each item as it is drawn."""
    is_lazy = is_lazy_iterable(images)
    sources = images if is_lazy and isinstance(images, Iterable) else list_sources(images)[0]
    return (capture_source(source, max_side, is_lazy) for source in sources)
