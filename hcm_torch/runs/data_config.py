"""The data set of an inference run: the user's overrides, completed from the checkpoint's metadata."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, TypeAlias

from hcm_torch.config.data import DataSettings
from hcm_torch.errors import HcmError

DatasetPresets: TypeAlias = Mapping[str, Mapping[str, Any]]  # the content of conf/data/NAME.yaml, by NAME


def make_data_metadata(data: DataSettings) -> dict[str, Any]:
    """Return what a checkpoint stores of `data`: enough to locate it from any directory and to repeat its split."""
    metadata = {key: value for key, value in asdict(data).items() if key not in ("split", "url")}
    return metadata | {key: _make_absolute(metadata[key]) for key in ("root", "masks")}


def resolve_data_settings(
    overrides: Mapping[str, Any], metadata: dict[str, Any] | None, presets: DatasetPresets
) -> DataSettings:
    """Apply `overrides` to `metadata`, which is from `make_data_metadata`, or None for a model learned in Python."""
    metadata = metadata or {}
    name = overrides.get("name") or metadata.get("name")
    if "name" not in overrides and overrides.get("root") and name in (None, "demo"):
        name = "folder"
    if name is None:
        raise HcmError("the checkpoint names no data set; add data=folder data.root=IMAGES")
    is_other_directory = name == "folder" and _make_absolute(overrides.get("root")) not in (None, metadata.get("root"))
    if name != metadata.get("name") or is_other_directory:
        metadata = {}
    elif name != "folder" and not os.path.exists(metadata.get("root") or ""):
        metadata = metadata | {"root": None}  # The model was learned on another machine: use the default location.
    return DataSettings(**{**metadata, **presets.get(name, {}), **overrides, "name": name})


def _make_absolute(path: str | None) -> str | None:
    return os.path.abspath(os.path.expanduser(path)) if path else None
