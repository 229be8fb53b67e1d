"""Atomic file writes, which a caller can stage and commit later."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

RUN_MARKER = ".hcm_run"  # the manifest of an output directory; image discovery skips directories that contain one
PARTIAL_SUFFIX = ".hcm-part"


class StagedFile(NamedTuple):
    """A complete file that has not been moved to its destination yet."""

    temporary_path: Path
    destination: Path


_STAGING: ContextVar[tuple[Path, list[StagedFile]] | None] = ContextVar("staging", default=None)


@contextmanager
def write_atomically(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds. Creates the parent directories.

    The temporary path lacks the suffix of `path`, so that a killed process leaves nothing that resembles a result;
    a writer that infers the format from the suffix must be given the format. Inside `stage_writes`, the file is
    staged and `path` is not touched.
    """
    path = Path(path)
    staging = _STAGING.get()
    directory = staging[0] if staging else path.parent
    directory.mkdir(parents=True, exist_ok=True)
    temporary_path = directory / f".{os.urandom(8).hex()}{PARTIAL_SUFFIX}"
    try:
        yield temporary_path
        if staging:
            staging[1].append(StagedFile(temporary_path, path))
        else:
            temporary_path.replace(path)
    except BaseException:
        temporary_path.unlink(missing_ok=True)
        raise


@contextmanager
def stage_writes(staging_directory: Path) -> Iterator[list[StagedFile]]:
    """Divert this thread's `write_atomically` calls to `staging_directory`, and yield the growing list of files."""
    staged_files: list[StagedFile] = []
    token = _STAGING.set((staging_directory, staged_files))
    try:
        yield staged_files
    finally:
        _STAGING.reset(token)


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files that a killed `write_atomically` left under `directory`."""
    for temporary_path in directory.rglob(f".*{PARTIAL_SUFFIX}"):
        temporary_path.unlink(missing_ok=True)
