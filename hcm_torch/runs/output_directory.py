"""Exclusive access to an output directory, in which a run replaces and deletes only the files that a run wrote.

Every output is first written to a staging directory. `OutputDirectory.commit_files` then checks that the destination
is not a user's file, appends its name to the manifest, and moves the file.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import Any

from filelock import FileLock, Timeout

from hcm_torch.errors import HcmError
from hcm_torch.files import PARTIAL_SUFFIX, RUN_MARKER, StagedFile, stage_writes, write_atomically
from hcm_torch.runs.edited_files import find_edited_names, is_replaceable_export
from hcm_torch.runs.input_protection import RunInput, check_inputs_are_preserved
from hcm_torch.runs.jsonl_io import append_lines, encode_lines, truncate_lines
from hcm_torch.runs.manifest import (
    MANIFEST_VERSION,
    RunHeader,
    RunManifest,
    find_symbolic_link,
    list_run_files,
    read_manifest,
    select_regular_files,
    write_manifest,
)

LOCK_FILE = ".hcm_lock"
STAGING_DIRECTORY = ".hcm_staging"


class OutputDirectory:
    """A locked output directory. Use `lock_output_directory` to get one."""

    def __init__(self, path: Path, owned_names: Iterable[str], is_resumed: bool) -> None:
        self.path = path
        self.staging_directory = path / STAGING_DIRECTORY
        self.is_resumed = is_resumed  # whether it contains an earlier start of the same run
        self._owned_names = set(owned_names)
        self._checked_parents: set[str] = set()

    def contains_output(self, name: str) -> bool:
        """Return whether the file `name` was written by this run or, before `start_run`, by the earlier run."""
        return name in self._owned_names

    def start_run(self, header: RunHeader) -> None:
        """Delete the earlier run, unless it is resumed. Until this call, its files are untouched."""
        if not self.is_resumed:
            remove_run(self.path)
            self._owned_names.clear()
            write_manifest(self.path, RunManifest(header, []))

    def remove_outputs(self, prefix: str) -> None:
        """Delete the files of this run whose names start with `prefix`."""
        for name in self._owned_names:
            if name.startswith(prefix):
                (self.path / name).unlink(missing_ok=True)

    def check_destinations(self, names: Iterable[str]) -> None:
        """Raise HcmError if writing one of the files `names` would replace a user's file or follow a link."""
        for name in names:
            if name in self._owned_names:
                continue
            parent = name.rpartition("/")[0]
            if parent not in self._checked_parents:
                if link := find_symbolic_link(self.path, parent):
                    raise HcmError(f"output path {link} is a symbolic link; remove it, or set out to another directory")
                self._checked_parents.add(parent)
            if os.path.lexists(self.path / name) and not is_replaceable_export(self.path, name):
                raise HcmError(
                    f"output path {self.path / name} exists and is not listed in the run manifest {RUN_MARKER}; "
                    "move it, or set out to another directory"
                )

    def record_names(self, names: Sequence[str]) -> None:
        """Append the files `names`, which are about to be created, to the manifest."""
        self.check_destinations(names)
        if new_names := [name for name in names if name not in self._owned_names]:
            append_lines(self.path / RUN_MARKER, encode_lines(new_names))
            self._owned_names.update(new_names)

    def commit_files(self, staged_files: Sequence[StagedFile]) -> None:
        """Move `staged_files` to their destinations. They are recorded first, so that a kill leaves none unlisted."""
        self.record_names([file.destination.relative_to(self.path).as_posix() for file in staged_files])
        for file in staged_files:
            file.destination.parent.mkdir(parents=True, exist_ok=True)
            file.temporary_path.replace(file.destination)

    @contextmanager
    def commit_writes(self) -> Iterator[None]:
        """Stage the block's `write_atomically` calls, and commit them if it succeeds."""
        with stage_writes(self.staging_directory) as staged_files:
            yield
        self.commit_files(staged_files)

    def write_lines(self, name: str, lines: Iterable[bytes]) -> None:
        with self.commit_writes(), write_atomically(self.path / name) as path, path.open("wb") as file:
            file.writelines(lines)

    def write_json(self, name: str, content: Any) -> None:
        self.write_lines(name, [json.dumps(content, indent=2).encode("ascii"), b"\n"])


@contextmanager
def lock_output_directory(
    output_directory: str | Path,
    header: RunHeader,
    planned_names: Sequence[str] = (),
    list_inputs: Callable[[], Iterable[RunInput]] = tuple,
    overwrite: bool = False,
    resume: bool = False,
) -> Iterator[OutputDirectory]:
    """Lock `output_directory` for the run `header`, or raise HcmError if that run would damage its contents.

    `planned_names` are the outputs that are known in advance; conflicts with them are reported before any work.
    `list_inputs` is called only if the run could delete or replace a file. A new directory that stays empty is removed.
    """
    path = Path(output_directory).expanduser().absolute()
    if path.exists() and not path.is_dir():
        raise HcmError(f"out={path} is a file: expected a directory")
    with _hold_lock(path):
        earlier = read_manifest(path)
        listed_names = list_run_files(path, earlier) if earlier else []
        edited_names = find_edited_names(path, select_regular_files(path, listed_names))
        listed_names = [name for name in listed_names if name not in edited_names]
        owned_names = select_regular_files(path, listed_names)
        is_resumed = bool(
            earlier and owned_names and _check_earlier_run(path, earlier.header, header, overwrite, resume)
        )
        if conflicts := sorted(edited_names.intersection(planned_names)):
            raise HcmError(
                f"{path / conflicts[0]} was edited, and the run would replace it; "
                "move it, or set out to another directory"
            )
        if endangered_names := [name for name in (*listed_names, *planned_names) if os.path.lexists(path / name)]:
            check_inputs_are_preserved(path, dict.fromkeys(endangered_names), list_inputs())
        directory = OutputDirectory(path, owned_names, is_resumed)
        directory.check_destinations([*planned_names, *([] if earlier else [RUN_MARKER])])
        _remove_temporary_files(path)
        _prune_manifest(path)
        try:
            yield directory
        finally:
            with suppress(OSError):  # A full disk must not mask the run's own error.
                _remove_temporary_files(path)
                _prune_manifest(path)


def remove_run(directory: Path) -> None:
    """Delete the unedited files of the run in `directory`, its manifest, and the subdirectories that become empty."""
    manifest = read_manifest(directory)
    if manifest is None:
        return
    names = select_regular_files(directory, list_run_files(directory, manifest))
    for name in set(names) - find_edited_names(directory, names):
        (directory / name).unlink()
    for parent in sorted({parent for name in names for parent in PurePath(name).parents[:-1]}, reverse=True):
        _remove_temporary_files(directory / parent)
        with suppress(OSError):
            (directory / parent).rmdir()
    (directory / RUN_MARKER).unlink()


@contextmanager
def _hold_lock(directory: Path) -> Iterator[None]:
    is_new = not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / LOCK_FILE, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise HcmError(f"another run is writing to {directory}; wait for it, or set out to another directory") from None
    try:
        yield
    finally:
        with suppress(OSError):
            (directory / LOCK_FILE).unlink()
        lock.release()
        if is_new:
            with suppress(OSError):
                directory.rmdir()


def _check_earlier_run(directory: Path, earlier: RunHeader, header: RunHeader, overwrite: bool, resume: bool) -> bool:
    """Return whether the run `header` resumes `earlier`. Raises HcmError if it may neither resume nor replace it."""
    if earlier.command != header.command or earlier.identity.get("command") != header.identity.get("command"):
        command = " ".join(filter(None, (earlier.identity.get("command"), earlier.command)))
        raise HcmError(f"{directory} contains the results of another command ({command}); set out to another directory")
    if overwrite or earlier.refused:
        return False
    if not resume:
        raise HcmError(
            f"{directory} contains results; add overwrite=true or resume=true, or set out to another directory"
        )
    if earlier.version != MANIFEST_VERSION:
        raise make_resume_error(directory, "another version of hcm_torch started it, whose results may differ")
    if differences := earlier.find_differences(header):
        raise make_resume_error(directory, f"this run differs from that one in {', '.join(differences)}")
    return True


def make_resume_error(directory: Path, reason: str) -> HcmError:
    return HcmError(
        f"cannot resume {directory}: {reason}; replace resume=true by overwrite=true, or set out to another directory"
    )


def _prune_manifest(directory: Path) -> None:
    """Drop a truncated last line, and the names of files that were deleted or never created."""
    manifest = read_manifest(directory)
    if manifest is None:
        return
    truncate_lines(directory / RUN_MARKER)
    names = select_regular_files(directory, manifest.names)
    if names != manifest.names and manifest.header.version == MANIFEST_VERSION:
        write_manifest(directory, RunManifest(manifest.header, names))


def _remove_temporary_files(directory: Path) -> None:
    """Not recursive, because other runs may be writing to subdirectories."""
    shutil.rmtree(directory / STAGING_DIRECTORY, ignore_errors=True)
    for path in directory.glob(f".*{PARTIAL_SUFFIX}"):
        path.unlink(missing_ok=True)
