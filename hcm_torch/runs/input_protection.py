"""Checks that a run deletes, replaces and hides none of its own inputs."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from hcm_torch.data.registry import ImageDataset
from hcm_torch.errors import HcmError


class RunInput(NamedTuple):
    key: str  # the configuration key that selects the file
    path: Path


def list_dataset_inputs(dataset: ImageDataset) -> Iterator[RunInput]:
    for sample in dataset.samples:
        yield RunInput("data.root", sample.path)
        if sample.ground_truth_path:
            yield RunInput("data.masks", sample.ground_truth_path)


def list_path_inputs(key: str, path: str | Path | None) -> list[RunInput]:
    """Return the file `path`, or the files under the directory `path`."""
    if not path:
        return []
    root = Path(path).expanduser()
    return [RunInput(key, file) for file in (root, *root.rglob("*")) if file.is_file()]


def check_inputs_are_preserved(directory: Path, names: Iterable[str], inputs: Iterable[RunInput]) -> None:
    """Raise HcmError if one of `inputs` is among the files `names` under `directory`.

    Files are compared by inode, which covers symbolic links, bind mounts and case-insensitive file systems. A hard
    link in another directory survives the removal of the original, so the parent directories must match as well.
    """
    endangered_paths: dict[tuple[int, int], list[Path]] = {}
    for name in names:
        if inode := _get_inode(directory / name):
            endangered_paths.setdefault(inode, []).append(directory / name)
    for key, input_path in inputs if endangered_paths else ():
        inode = _get_inode(input_path)
        for path in endangered_paths.get(inode, []) if inode else []:
            if path.resolve().parent.samefile(input_path.resolve().parent):
                raise HcmError(
                    f"{path} is an input of this run ({key}), and the run would delete or replace it; "
                    f"set out to another directory, or move the inputs out of {directory}"
                )


def check_output_location(output_directory: str, dataset: ImageDataset) -> None:
    """Raise HcmError if the output directory would hide the images, or mix predictions into the ground truth.

    Image discovery skips output directories, so one may lie under the image root but must not contain input images.
    """
    directory = Path(output_directory).expanduser().resolve()
    if directory.is_relative_to(dataset.root.resolve()):
        image_directories = {sample.path.parent for sample in dataset.samples}
        if any(parent.resolve().is_relative_to(directory) for parent in image_directories):
            raise HcmError(
                f"out={output_directory} contains the input images (data.root); "
                f"set out to a separate directory, such as {directory / 'run'}"
            )
    for parent in {sample.ground_truth_path.parent for sample in dataset.samples if sample.ground_truth_path}:
        if any(parent.resolve().is_relative_to((directory / name).resolve()) for name in ("masks", "instances")):
            raise HcmError(
                f"{parent} contains the ground truth (data.masks), and out={output_directory} stores predicted masks "
                "there; set out to another directory"
            )


def _get_inode(path: Path) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino
