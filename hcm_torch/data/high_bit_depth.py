"""Decoding of TIFF, PNG and Netpbm files with more than 8 bits per sample, which Pillow truncates or refuses."""

import re
from dataclasses import dataclass
from typing import IO

import numpy as np
from PIL import ExifTags, Image

from hcm_torch.data.image_file import check_size
from hcm_torch.data.orientation import get_orientation

_HEADER_LENGTH = 1024  # Bytes; leaves room for the comments in a Netpbm header.
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # Both byte orders of TIFF and BigTIFF.
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_BIT_DEPTH_OFFSET = 24
_NETPBM_HEADER = re.compile(rb"P([56])" + rb"(?:\s|#[^\r\n]*[\r\n])+(\d+)" * 3 + rb"\s")  # Width, height, maximum.


@dataclass(frozen=True)
class Raster:
    """One frame of a file, unscaled and in the stored orientation."""

    samples: np.ndarray  # [h, w, channel]: gray or RGB, optionally followed by alpha
    orientation: int = 1  # EXIF
    white_is_zero: bool = False
    frame_count: int = 1  # Of the whole file.
    skipped_channel_count: int = 0  # Channels that are neither color nor alpha.


def read_high_bit_depth(stream: IO[bytes], frame_index: int = 0) -> Raster | None:
    """Decode one frame of `stream`, or return None for a file that Pillow decodes without loss."""
    stream.seek(0)
    header = stream.read(_HEADER_LENGTH)
    stream.seek(0)
    if header.startswith(_TIFF_SIGNATURES):
        return _read_tiff(stream, frame_index)
    if header.startswith(_PNG_SIGNATURE) and header.startswith(b"\x10", _PNG_BIT_DEPTH_OFFSET) and frame_index == 0:
        return _read_png(stream)
    if (match := _NETPBM_HEADER.match(header)) and int(match[4]) > 255:
        return _read_netpbm(stream, match)
    return None


def _read_tiff(stream: IO[bytes], frame_index: int) -> Raster | None:
    import tifffile
    from tifffile import EXTRASAMPLE, PHOTOMETRIC

    with tifffile.TiffFile(stream, name="image") as tiff:
        if not tiff.pages:
            raise ValueError("the TIFF file is truncated or damaged")
        page = tiff.pages[frame_index].aspage()
        is_gray = page.photometric in {PHOTOMETRIC.MINISBLACK.value, PHOTOMETRIC.MINISWHITE.value}
        if np.max(page.bitspersample) <= 8 or not (is_gray or page.photometric == PHOTOMETRIC.RGB):
            return None
        check_size(page.imagewidth, page.imagelength)
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [planar channel, h, w, interleaved channel]
        samples = planes.transpose(1, 2, 0, 3).reshape(page.imagelength, page.imagewidth, -1)

        has_alpha = bool(page.extrasamples) and page.extrasamples[-1] != EXTRASAMPLE.UNSPECIFIED
        color_count = 3 if samples.shape[2] - has_alpha >= 3 else 1  # Array writers tag RGB data as gray with extras.
        channel_indices = [*range(color_count), *([-1] if has_alpha else [])]
        return Raster(
            samples=samples[..., channel_indices],
            orientation=int(page.tags.valueof(ExifTags.Base.Orientation.value, 1)),
            white_is_zero=page.photometric == PHOTOMETRIC.MINISWHITE and "PhotometricInterpretation" in page.tags,
            frame_count=len(tiff.pages),
            skipped_channel_count=samples.shape[2] - len(channel_indices),
        )


def _read_png(stream: IO[bytes]) -> Raster:
    from imagecodecs import png_decode

    with Image.open(stream) as image:
        check_size(*image.size)
        image.load()  # Reports truncation, and reads an EXIF chunk that follows the pixels.
        stream.seek(0)
        samples = np.atleast_3d(png_decode(stream.read()))
        return Raster(samples, get_orientation(image), frame_count=getattr(image, "n_frames", 1))


def _read_netpbm(stream: IO[bytes], header: re.Match[bytes]) -> Raster:
    magic_number, width, height, _ = map(int, header.groups())
    check_size(width, height)
    channel_count = 3 if magic_number == 6 else 1
    byte_count = 2 * height * width * channel_count
    stream.seek(header.end())
    content = stream.read(byte_count)
    if len(content) < byte_count:
        raise ValueError("the file is truncated")
    return Raster(np.frombuffer(content, ">u2").reshape(height, width, channel_count))
