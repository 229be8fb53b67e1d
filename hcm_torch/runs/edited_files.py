"""Detect exports that a user has edited. From then on such a file is the user's: no run replaces or deletes it."""

import hashlib
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from hcm_torch.data.provenance import is_unedited_labelme_export
from hcm_torch.runs.jsonl_io import read_json_object

EXPORT_DIGESTS_FILE = ".hcm_export_digests"  # the digests of landmarks.tps and of the text files in yolo/, by name


def compute_export_digests(directory: Path, paths: Iterable[Path]) -> dict[str, str]:
    """Return the content of `EXPORT_DIGESTS_FILE` for the editable files among `paths`."""
    editable_paths = [path for path in paths if path.suffix in (".tps", ".txt", ".yaml")]
    return {path.relative_to(directory).as_posix(): _compute_digest(path) for path in editable_paths}


def find_edited_names(directory: Path, names: Iterable[str]) -> set[str]:
    """Return the edited exports among the existing files `names`, which may lie in the job directories of a sweep."""
    existing_names = set(names)
    edited_names = set()
    for name in existing_names:
        if _is_labelme_name(name) and not is_unedited_labelme_export(directory / name):
            edited_names.add(name)
        elif name.endswith(EXPORT_DIGESTS_FILE):
            prefix = name.removesuffix(EXPORT_DIGESTS_FILE)
            digests = {prefix + key: digest for key, digest in read_json_object(directory / name).items()}
            edited_names.update(
                key for key in digests.keys() & existing_names if _compute_digest(directory / key) != digests[key]
            )
    return edited_names


def is_replaceable_export(directory: Path, name: str) -> bool:
    """Return whether `name` is an unedited LabelMe export. One whose edits were undone may not be in the manifest."""
    return (
        _is_labelme_name(name) and not (directory / name).is_symlink() and is_unedited_labelme_export(directory / name)
    )


def _is_labelme_name(name: str) -> bool:
    return name.endswith(".json") and "labelme" in PurePosixPath(name).parts[:2]


def _compute_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]
