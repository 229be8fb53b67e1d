"""Locating a public dataset on disk, and downloading it if it is missing."""

import os
import re
import shutil
import socket
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from hcm_torch.config.data import DataSettings
from hcm_torch.errors import HcmError

TIMEOUT_SECONDS = 30.0  # Without any data from the server.
_NESTED_ARCHIVE = re.compile(r"(^|/)[^./][^/]*\.(tar|tar\.gz|tgz)$")


@dataclass(frozen=True)
class DatasetSpec:
    """The description of a public dataset."""

    title: str
    directory_name: str
    manual_url: str  # Where users can download it themselves.
    layout: str  # The directory's content, for messages.
    member_pattern: re.Pattern[str]  # Selects archive members; group 1 is the path to extract to.
    has_layout: Callable[[Path], bool]
    verify: Callable[[Path], None]  # Raises HcmError unless an extracted download is complete.
    archive_md5: Mapping[str, str] = field(default_factory=dict)  # Published checksums, by URL.
    mirrors: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # By URL: those to try if it fails.


def locate_dataset(spec: DatasetSpec, settings: DataSettings) -> tuple[Path, Path]:
    """Return the root that sample names are relative to, and the dataset's directory: the root or its child."""
    default_root = Path(os.environ.get("HCM_DATA") or "data") / spec.directory_name
    root = Path(settings.root or default_root).expanduser().absolute()
    for directory in (root, root / spec.directory_name):
        if spec.has_layout(directory):
            return root, directory

    advice = f"Get it from {spec.manual_url}, and unpack it so that {root} contains {spec.layout}, or set data.root"
    is_occupied = root.exists() and (not root.is_dir() or any(root.iterdir()))
    if is_occupied and spec.has_layout(root):  # A parallel job has just finished the download.
        return root, root
    if is_occupied or not settings.url:
        raise HcmError(f"{spec.title} is not in {root}. {advice}")

    failures = []
    for url in (settings.url, *spec.mirrors.get(settings.url, ())):
        try:
            _install_dataset(spec, url, root)
            return root, root
        except Exception as error:  # From the network, the disk, either archive format or the verification.
            failures.append(f"from {url}: {' '.join(str(error).split()).rstrip('.')}")
    raise HcmError(f"can't download {spec.title} {'; or '.join(failures)}. {advice}")


def _install_dataset(spec: DatasetSpec, url: str, root: Path) -> None:
    """Download, extract and verify, then move the result to `root` atomically. Parallel jobs wait for the first."""
    from filelock import FileLock

    root.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(root.with_name(f".{root.name}.lock")):
        if spec.has_layout(root):
            return
        with tempfile.TemporaryDirectory(prefix=f".{root.name}-", dir=root.parent) as temporary_directory:
            archive = Path(temporary_directory, "archive")
            extracted_directory = Path(temporary_directory, "extracted")
            _download_file(url, archive, spec.archive_md5.get(url))
            _extract_members(archive, extracted_directory, spec.member_pattern)
            if not spec.has_layout(extracted_directory):
                raise HcmError(f"the archive does not contain {spec.layout}")
            spec.verify(extracted_directory)
            extracted_directory.replace(root)


def _download_file(url: str, path: Path, md5: str | None) -> None:
    from torchvision.datasets.utils import download_url

    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT_SECONDS)  # download_url has no timeout parameter.
    try:
        download_url(url, path.parent, path.name, md5)
    finally:
        socket.setdefaulttimeout(previous_timeout)


def _extract_members(archive: Path, directory: Path, pattern: re.Pattern[str], is_nested: bool = False) -> None:
    """Extract the members that match `pattern`, including those of archives nested one level deep."""
    for name, stream in _iterate_members(archive):
        if match := pattern.search(name):
            _write_stream(stream, directory / match[1])
        elif not is_nested and _NESTED_ARCHIVE.search(name):
            nested_archive = archive.with_name("nested")
            _write_stream(stream, nested_archive)
            _extract_members(nested_archive, directory, pattern, is_nested=True)


def _iterate_members(archive: Path) -> Iterator[tuple[str, IO[bytes]]]:
    if tarfile.is_tarfile(archive):
        with tarfile.open(archive) as tar_file:
            for member in tar_file:
                if member.isfile() and (stream := tar_file.extractfile(member)):
                    yield member.name, stream
    elif zipfile.is_zipfile(archive):
        with zipfile.ZipFile(archive) as zip_file:
            for name in zip_file.namelist():
                with zip_file.open(name) as entry:
                    yield name, entry
    else:
        raise HcmError("the response is not a tar or zip archive")


def _write_stream(stream: IO[bytes], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        shutil.copyfileobj(stream, file)
