"""Reading and writing checkpoint files."""

import io
from pathlib import Path

import torch

from hcm_torch.checkpoint.migration_v1 import migrate_version_1
from hcm_torch.checkpoint.schema import VERSION, Checkpoint, compute_digest, deserialize_value, serialize_value
from hcm_torch.errors import HcmError
from hcm_torch.files import write_atomically

FORMAT = "hcm_torch"
MIGRATIONS = {1: migrate_version_1}  # each converts the content of its version to that of the next


def write_checkpoint(checkpoint: Checkpoint, path: str | Path) -> None:
    content = serialize_value(checkpoint)
    buffer = io.BytesIO()
    torch.save({"format": FORMAT, "version": VERSION, "digest": compute_digest(content), "content": content}, buffer)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getvalue())


def read_checkpoint(path: str | Path) -> Checkpoint:
    """Read the checkpoint at `path`, or the `model.pt` in that directory, and migrate it to the current version."""
    path = Path(path) / "model.pt" if Path(path).is_dir() else Path(path)
    if not path.is_file():
        raise HcmError(f"there is no checkpoint at {path}")
    buffer = io.BytesIO(path.read_bytes())
    try:
        stored = torch.load(buffer, map_location="cpu", weights_only=True)
    except Exception:  # The zip reader and the unpickler raise many types of exception for corrupt data.
        raise HcmError(f"{path} is damaged, or is not a checkpoint") from None
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise HcmError(f"{path} is not an hcm_torch checkpoint")
    version = stored.get("version")
    if version not in range(1, VERSION + 1):
        raise HcmError(f"{path} has format version {version}, and this release reads 1 to {VERSION}; upgrade hcm_torch")
    content = stored.get("content", {})
    if stored.get("digest") != compute_digest(content):
        raise HcmError(f"{path} is damaged: its content does not match its checksum")
    for source_version in range(stored["version"], VERSION):
        content = MIGRATIONS[source_version](content)
    try:
        checkpoint: Checkpoint = deserialize_value(content)
    except (KeyError, TypeError):
        raise HcmError(f"{path} was written by an unreleased version of hcm_torch; learn the model again") from None
    return checkpoint
