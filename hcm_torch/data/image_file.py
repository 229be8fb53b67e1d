"""Opening encoded images: format detection, the size limit, and translation of decoder errors."""

import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, TypeAlias

from PIL import Image, UnidentifiedImageError

from hcm_torch.data.file_discovery import RAW_MESSAGE, RAW_SUFFIXES
from hcm_torch.errors import PhotoError

MAX_PIXELS = 500_000_000  # Phones produce 200 megapixels, and pixel-shift cameras a little over 400.
JPEG_END_MARKER = b"\xff\xd9"

ImageFile: TypeAlias = str | os.PathLike[str] | IO[bytes]


class _PillowLimitSuspension:
    """Disables Pillow's process-wide pixel limit, which is below camera sizes, while any thread is in the context."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.reader_count = 0

    def __enter__(self) -> None:
        with self.lock:
            if not self.reader_count:
                self.saved_limit = Image.MAX_IMAGE_PIXELS
                Image.MAX_IMAGE_PIXELS = None
            self.reader_count += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.reader_count -= 1
            if not self.reader_count:
                Image.MAX_IMAGE_PIXELS = self.saved_limit


_pillow_limit_suspension = _PillowLimitSuspension()


@contextmanager
def guard_decoding(name: str) -> Iterator[None]:
    """Suspend Pillow's pixel limit, and convert any exception in the block to a PhotoError that contains `name`."""
    try:
        with _pillow_limit_suspension:
            yield
    except PhotoError:
        raise
    except Exception as error:  # Decoders raise exceptions of many types on damaged data.
        reason = getattr(error, "strerror", None) or " ".join(str(error).split()) or type(error).__name__
        raise PhotoError(f"can't read {name or 'the image'}: {reason}") from None


@contextmanager
def open_stream(file: ImageFile, name: str) -> Iterator[IO[bytes]]:
    """Yield the bytes of `file` under `guard_decoding`. A stream that the caller passes stays open."""
    with guard_decoding(name):
        if Path(name).suffix.lower() in RAW_SUFFIXES:  # Many are TIFFs, of which Pillow would read the thumbnail.
            raise ValueError(RAW_MESSAGE)
        with open(file, "rb") if isinstance(file, str | os.PathLike) else nullcontext(file) as stream:
            yield stream


@contextmanager
def open_image(file: ImageFile, name: str) -> Iterator[Image.Image]:
    """Yield the Pillow image in `file`, not yet decoded. Any exception in the block becomes a PhotoError."""
    with open_stream(file, name) as stream, _identify_image(stream) as image:
        check_size(*image.size)
        if image.format == "JPEG" and _lacks_end_marker(stream):
            with Image.open(_restore_end_marker(stream)) as restored_image:
                yield restored_image
        else:
            yield image


def check_size(width: int, height: int) -> None:
    """Raise ValueError unless the pixel count is from 1 to `MAX_PIXELS`."""
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width} x {height} exceeds the limit of {MAX_PIXELS // 10**6} megapixels")
    if not width or not height:
        raise ValueError("the image has no pixels")


def _identify_image(stream: IO[bytes]) -> Image.Image:
    try:
        return Image.open(stream)
    except UnidentifiedImageError:
        from pillow_heif import HeifImageFile  # Slow to import. Used directly, it registers nothing with Pillow.

    try:
        stream.seek(0)
        return HeifImageFile(stream)
    except SyntaxError:
        raise ValueError("the file is empty, damaged or not an image") from None


def _lacks_end_marker(stream: IO[bytes]) -> bool:
    """Whether no end marker follows the JPEG header, at whose end Pillow has left `stream`."""
    scan_offset = stream.tell()
    stream.seek(-len(JPEG_END_MARKER), os.SEEK_END)
    if stream.read() == JPEG_END_MARKER:
        return False
    stream.seek(scan_offset)
    return JPEG_END_MARKER not in stream.read()  # Phones append video and metadata after the marker.


def _restore_end_marker(stream: IO[bytes]) -> io.BytesIO:
    """Append the end marker to a JPEG whose compressed data is complete. Raises ValueError if it is not.

    libjpeg fills missing blocks with gray when it meets an early marker. The data is therefore complete only if bytes
    inserted before the marker leave the decoded pixels unchanged.
    """
    stream.seek(0)
    content = stream.read()
    try:
        plain, padded = (
            Image.open(io.BytesIO(content + padding + JPEG_END_MARKER)).tobytes()
            for padding in (b"", bytes(range(255)))
        )
        is_complete = plain == padded
    except OSError:
        is_complete = False
    if not is_complete:
        raise ValueError("the JPEG file is truncated")
    return io.BytesIO(content + JPEG_END_MARKER)
