"""Recursive search for image files, with a count of everything that is skipped."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from hcm_torch.errors import HcmError
from hcm_torch.files import RUN_MARKER

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".png", ".tif", ".tiff", ".bmp", ".gif", ".webp"}
    | {".heic", ".heif", ".hif", ".avif", ".pbm", ".pgm", ".ppm", ".pnm", ".tga"}
)
RAW_SUFFIXES = frozenset(
    {".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dng", ".erf", ".iiq", ".kdc", ".mrw", ".nef", ".nrw", ".orf"}
    | {".pef", ".raf", ".raw", ".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f"}
)
RAW_MESSAGE = "camera RAW is not supported: export JPEG or TIFF"
OUTPUT_SUBDIRECTORIES = frozenset({"masks", "instances", "cutouts", "crops", "figures"})
SYSTEM_DIRECTORIES = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"})


def find_images(root: Path, excluded_directory: Path | None = None) -> tuple[list[Path], dict[str, int]]:
    """Return the image files under `root`, sorted by path, and the number of skipped entries by reason.

    `root` may be a single file. `excluded_directory`, such as that of the ground-truth masks, is not searched.
    """
    if root.is_file():
        return [root], {}
    if not root.is_dir():
        raise HcmError(f"{root} does not exist")
    skipped_files: Counter[str] = Counter()
    visited = {root.resolve()} | ({excluded_directory.resolve()} if excluded_directory else set())
    paths = sorted(_walk_directory(root, visited, skipped_files), key=Path.as_posix)
    if not paths:
        detail = f" (skipped: {format_skipped_files(skipped_files)})" if skipped_files else ""
        raise HcmError(f"no images in {root}{detail}")
    return paths, dict(sorted(skipped_files.items()))


def format_skipped_files(skipped_files: Mapping[str, int]) -> str:
    """Format counts by reason, such as "2 .txt, 1 hidden directory"."""
    return ", ".join(f"{count} {reason}" for reason, count in sorted(skipped_files.items()))


def _walk_directory(directory: Path, visited: set[Path], skipped_files: Counter[str]) -> Iterator[Path]:
    """Yield image files, following symbolic links. Updates the accumulators `visited` and `skipped_files`."""
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: (entry.is_symlink(), entry.name))
    except OSError as error:
        raise HcmError(f"can't list {directory}: {error.strerror}") from None
    for entry in entries:
        path = directory / entry.name
        is_directory = os.path.isdir(path)
        if reason := _get_directory_skip_reason(path) if is_directory else _get_file_skip_reason(path):
            skipped_files[reason] += 1
        elif not is_directory:
            yield path
        elif (resolved_path := path.resolve()) not in visited:
            visited.add(resolved_path)
            yield from _walk_directory(path, visited, skipped_files)


def _get_directory_skip_reason(path: Path) -> str | None:
    if path.name.startswith(".") or path.name in SYSTEM_DIRECTORIES:
        return "hidden directory"
    if not os.access(path, os.R_OK | os.X_OK):
        return "unreadable directory"
    # The parent has a marker only if the search started in an output directory.
    is_output_subdirectory = path.name in OUTPUT_SUBDIRECTORIES and (path.parent / RUN_MARKER).exists()
    return "output directory" if is_output_subdirectory or (path / RUN_MARKER).exists() else None


def _get_file_skip_reason(path: Path) -> str | None:
    suffix = path.suffix.lower()
    if path.name.startswith("._"):
        return "._*"
    if path.name.startswith("."):
        return f"hidden {suffix}" if suffix else path.name
    if suffix in RAW_SUFFIXES:
        return f"{suffix} ({RAW_MESSAGE})"
    return None if suffix in IMAGE_SUFFIXES else suffix or "without extension"
