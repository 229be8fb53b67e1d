"""Digests of a run's inputs, by which resume and merge tell runs apart."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from hcm_torch.data.registry import Sample

DIGESTS_FILE = ".hcm_digests"  # one line per processed image, from `compute_sample_digests`
DIGEST_LENGTH = 16  # hexadecimal digits


def flatten_config(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the nested `values` under dotted keys, with the types that a JSON round trip gives."""
    flat_values: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            flat_values |= flatten_config(value, f"{prefix}{name}.")
        else:
            flat_values[prefix + name] = json.loads(json.dumps(value))
    return flat_values


def compute_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:DIGEST_LENGTH]


def compute_file_digest(path: Path | None) -> str | None:
    """Return a digest of the content of `path`, or None if it cannot be read."""
    if path is None or not os.path.isfile(path):
        return None
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]
    except OSError:
        return None


def compute_sample_digests(sample: Sample) -> dict[str, str | None]:
    """Return the name of `sample`, and content digests of its image and of its ground truth, if that is scored."""
    return {
        "name": sample.name,
        "image": compute_file_digest(sample.path),
        "ground_truth": compute_file_digest(sample.ground_truth_path if sample.load_ground_truth else None),
    }


def compute_listing_digest(samples: Iterable[Sample]) -> str:
    """Return a digest of image names and file sizes. It reads no image, and survives a move of the directory."""
    return compute_digest(
        [(sample.name, os.path.getsize(sample.path) if os.path.exists(sample.path) else None) for sample in samples]
    )
