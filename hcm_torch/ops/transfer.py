"""Copies between the host and a device that make the host wait as rarely as possible."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor


def upload_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the host's `tensor` on `device`, without waiting for queued kernels."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def upload_array(array: np.ndarray, device: torch.device) -> Tensor:
    """Return `upload_tensor` of `array`. On the CPU the result shares its memory."""
    return upload_tensor(torch.from_numpy(array), device)


@lru_cache(maxsize=1024)
def get_constant(values: tuple[Any, ...], device: torch.device) -> Tensor:
    """Return the nested tuple `values` as a float32 tensor that is uploaded once. It must not be modified."""
    return upload_array(np.array(values, np.float32), device)


@cache
def _get_copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def upload_stacked(arrays: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """Return the uint8 `arrays` stacked on `device`. On CUDA the copy overlaps with the kernels that are queued."""
    if device.type != "cuda":
        return torch.from_numpy(np.stack(arrays)).to(device)
    pinned = torch.empty(len(arrays), *arrays[0].shape, dtype=torch.uint8, pin_memory=True)
    np.stack(arrays, out=pinned.numpy())
    copy_stream = _get_copy_stream(device)
    with torch.cuda.stream(copy_stream):
        stacked = pinned.to(device, non_blocking=True)
    compute_stream = torch.cuda.current_stream(device)
    compute_stream.wait_stream(copy_stream)
    stacked.record_stream(compute_stream)  # The allocator must not reuse the memory while kernels read it.
    return stacked


def download_tensors(*tensors: Tensor) -> list[np.ndarray]:
    """Return non-empty `tensors` as arrays, after one synchronization. On CUDA all but the last are pinned memory."""
    # Copies on one stream finish in order, so the blocking copy of the last tensor also completes the others.
    copies = [tensor.to("cpu", non_blocking=tensor.is_cuda) for tensor in tensors[:-1]] + [tensors[-1].cpu()]
    return [copy.numpy() for copy in copies]
