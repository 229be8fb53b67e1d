"""Reading DINOv2 weights from a directory, the Hugging Face hub or its cache."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from hcm_torch.errors import HcmError

WEIGHTS_FILE = "model.safetensors"
SUPPORTED_MODELS = ("facebook/dinov2-small", "facebook/dinov2-base", "facebook/dinov2-with-registers-small")


@dataclass(frozen=True)
class PretrainedWeights:
    """The content of a model repository in the format of `transformers`."""

    name: str  # Hub name or directory.
    tensors: dict[str, Tensor]
    config: dict[str, Any]  # A directory's config.json; empty if there is none.
    revision: str | None  # Hub commit; None for a directory.


def read_weights(name: str, revision: str | None = None) -> PretrainedWeights:
    """Read the directory `name`, or else the hub model `name` at `revision`. Raises HcmError."""
    try:
        import huggingface_hub  # noqa: F401
        import safetensors  # noqa: F401
    except ImportError:
        raise HcmError('evidence=dinov2 needs its extra: in the checkout, run pip install ".[dinov2]"') from None

    directory = Path(name).expanduser()
    if directory.is_dir():
        return PretrainedWeights(name, _read_tensors(directory / WEIGHTS_FILE), _read_config(directory), None)
    if name.lower() not in SUPPORTED_MODELS:
        raise HcmError(
            f"evidence.backbone={name} is neither a directory nor a supported model: {', '.join(SUPPORTED_MODELS)}"
        )
    path = _fetch_weights(name, revision)
    return PretrainedWeights(name, _read_tensors(path), {}, path.parent.name)  # The cache is snapshots/COMMIT/FILE.


def compute_fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """Return the SHA-256 of the float32 values of `tensors` in key order. Checkpoints store this value."""
    digest = hashlib.sha256()
    for key in sorted(tensors):
        digest.update(tensors[key].float().numpy().data)
    return digest.hexdigest()


def _fetch_weights(name: str, revision: str | None) -> Path:
    """Return the cached file, and contact the hub only if there is none."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached_path = try_to_load_from_cache(name, WEIGHTS_FILE, revision=revision)
    if isinstance(cached_path, str):
        return Path(cached_path)
    try:
        return Path(hf_hub_download(name, WEIGHTS_FILE, revision=revision))
    except Exception as error:  # The hub client passes on its HTTP library's errors, which have no common base class.
        reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        raise HcmError(
            f"the download of {name} failed or is incomplete ({reason}); retry, or without a network "
            f"set evidence.backbone=DIRECTORY to a directory that contains its {WEIGHTS_FILE}"
        ) from None


def _read_tensors(path: Path) -> dict[str, Tensor]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        return load_file(path)
    except SafetensorError as error:
        raise HcmError(
            f"{path} is truncated or damaged ({error}); delete {path.resolve()} and download it again"
        ) from None
    except OSError as error:
        raise HcmError(
            f"can't load {path} ({error}); evidence.backbone=DIRECTORY must contain a readable {WEIGHTS_FILE}"
        ) from None


def _read_config(directory: Path) -> dict[str, Any]:
    path = directory / "config.json"
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, TypeError, ValueError) as error:
        raise HcmError(f"can't read {path}: {error}") from None
