"""The manifest of an output directory: a header that identifies the run, then one line per file that it wrote."""

import json
import os
import stat
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path, PurePath
from typing import Any

from hcm_torch.errors import HcmError
from hcm_torch.files import RUN_MARKER, write_atomically
from hcm_torch.runs.jsonl_io import encode_lines, read_complete_lines, read_json_object
from hcm_torch.runs.legacy_manifest import select_written_names

MANIFEST_VERSION = 2
LOG_DIRECTORY = "logs"  # of a sweep


@dataclass(frozen=True)
class RunHeader:
    command: str  # train, infer or sweep
    identity: dict[str, Any]  # everything that determines the results, as JSON values
    refused: bool = False  # a training run without a model; the next run replaces it without overwrite=true
    version: int = MANIFEST_VERSION

    def find_differences(self, other: "RunHeader") -> list[str]:
        """Return the identity keys whose values differ."""
        return [key for key in self.identity | other.identity if self.identity.get(key) != other.identity.get(key)]


@dataclass(frozen=True)
class RunManifest:
    header: RunHeader
    names: list[str]  # POSIX paths relative to the output directory


def read_manifest(directory: Path) -> RunManifest | None:
    """Return the manifest of `directory`, without duplicates and without names that point outside it."""
    lines = list(read_complete_lines(directory / RUN_MARKER))
    if not lines:
        return None
    try:
        fields, *names = map(json.loads, lines)
        header = RunHeader(**{"version": 1} | fields)
        names = [name for name in names if not PurePath(name).anchor and ".." not in PurePath(name).parts]
    except (ValueError, TypeError):
        raise HcmError(f"the run manifest {directory / RUN_MARKER} is corrupt; set out to another directory") from None
    if header.version == 1:
        names = select_written_names(directory, header.command, names)
    return RunManifest(header, list(dict.fromkeys(names)))


def write_manifest(directory: Path, manifest: RunManifest) -> None:
    with write_atomically(directory / RUN_MARKER) as temporary_path:
        temporary_path.write_bytes(encode_lines([asdict(manifest.header), *manifest.names]))


def list_run_files(directory: Path, manifest: RunManifest) -> list[str]:
    """Return the names in `manifest` and, for a sweep, the files of its jobs, each after the files that it lists.

    Jobs may run on other machines, so they do not append to the sweep's manifest. Instead, the job record
    logs/N.json establishes that logs/N.log and the run in N/ belong to the sweep.
    """
    names = list(manifest.names)
    for index in find_job_indices(directory) if manifest.header.command == "sweep" else []:
        if job_manifest := read_manifest(directory / str(index)):
            names += [f"{index}/{name}" for name in (*job_manifest.names, RUN_MARKER)]
        names += [f"{LOG_DIRECTORY}/{index}.log", f"{LOG_DIRECTORY}/{index}.json"]
    return names


def find_job_indices(sweep_directory: Path) -> list[int]:
    """Return the sorted indices of the jobs that have a record in the sweep's log directory."""
    paths = [path for path in (sweep_directory / LOG_DIRECTORY).glob("*.json") if path.stem.isdecimal()]
    return sorted(int(path.stem) for path in paths if {"overrides", "status", "error"} <= read_json_object(path).keys())


def select_regular_files(directory: Path, names: Iterable[str]) -> list[str]:
    """Return the `names` that exist as regular files and are not reached through a symbolic link under `directory`.

    A run creates no links, so a link and everything behind it belong to the user.
    """
    is_linked = cache(lambda parent: find_symbolic_link(directory, parent) is not None)

    def is_regular_file(name: str) -> bool:
        try:
            return stat.S_ISREG(os.lstat(directory / name).st_mode)
        except OSError:
            return False

    return [name for name in names if is_regular_file(name) and not is_linked(name.rpartition("/")[0])]


def find_symbolic_link(directory: Path, name: str) -> Path | None:
    """Return a symbolic link on the relative path `name` under `directory`, if there is one."""
    paths = [directory / part for part in (PurePath(name), *PurePath(name).parents) if part.name]
    return next((path for path in paths if path.is_symlink()), None)
