"""Device selection."""

import torch

from hcm_torch.errors import HcmError


def resolve_device(device: str | torch.device) -> torch.device:
    """Return the indexed device that `device` names. `auto` is CUDA if available; a missing GPU raises HcmError."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        resolved = torch.device(device)
    except RuntimeError:
        raise HcmError(f"device={device} is not a device; use auto, cpu, cuda or cuda:1") from None
    if resolved.type != "cuda":
        return resolved
    if (resolved.index or 0) >= torch.cuda.device_count():
        raise HcmError(
            f"device={device}, but this machine has {torch.cuda.device_count()} CUDA devices; use device=cpu"
        )
    return torch.device("cuda", torch.cuda.current_device() if resolved.index is None else resolved.index)


def is_out_of_memory(error: Exception) -> bool:
    """Whether `error` is a failed allocation. On the CPU, and in some CUDA libraries, that is a plain RuntimeError."""
    markers = ("DefaultCPUAllocator", "bad_alloc", "not enough memory", "out of memory", "ALLOC_FAILED")
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(marker.lower() in str(error).lower() for marker in markers)
