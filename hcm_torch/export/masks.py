"""Mask files and their names."""

import os
import unicodedata
from collections import Counter
from pathlib import Path, PurePosixPath

import numpy as np

from hcm_torch.export.png import encode_gray_png
from hcm_torch.files import write_atomically
from hcm_torch.results import Result

MAX_STEM_BYTES = 235  # file systems allow 255, and an instance number and a suffix are appended


def make_mask_names(image_names: list[str]) -> list[str]:
    """Return a relative PNG name for each image: `a.png` for `a.jpg`, or `a.jpg.png` where that would collide.

    The names differ from each other and from the directory names, even on a case-insensitive file system.
    """
    paths = [PurePosixPath(name) for name in image_names]
    short_names = [_make_png_name(path, path.stem) for path in paths]
    directories = {directory for parent in {path.parent for path in paths} for directory in (parent, *parent.parents)}
    name_counts = Counter(map(_normalize_name, short_names))
    name_counts.update({_normalize_name(str(directory)) for directory in directories})
    used_names = set(name_counts)
    mask_names = []
    for path, name in zip(paths, short_names, strict=True):
        if name_counts[_normalize_name(name)] > 1:
            name = _make_png_name(path, path.name)
            copy_number = 1
            while _normalize_name(name) in used_names:
                copy_number += 1
                name = _make_png_name(path, path.name, f"-{copy_number}")
            used_names.add(_normalize_name(name))
        mask_names.append(name)
    return mask_names


def write_masks(result: Result, output_directory: Path, mask_name: str) -> list[Path]:
    """Write the binary mask to `masks/` and the label map to `instances/`, unless the image is unreadable.

    The label map is an 8-bit PNG, or a 16-bit one if there are more than 255 detections.
    """
    if result.error is not None:
        return []
    label_dtype = np.min_scalar_type(len(result.detections))
    arrays = {
        output_directory / "masks" / mask_name: result.mask.view(np.uint8) * np.uint8(255),
        output_directory / "instances" / mask_name: result.instances.astype(label_dtype, copy=False),
    }
    for path, pixels in arrays.items():
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(encode_gray_png(pixels))
    return list(arrays)


def _make_png_name(image_path: PurePosixPath, stem: str, suffix: str = "") -> str:
    while len(os.fsencode(stem)) > MAX_STEM_BYTES:
        stem = stem[:-1]
    return str(image_path.with_name(f"{stem}{suffix}.png"))


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
