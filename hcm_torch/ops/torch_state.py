"""Thread-local control of the torch state that callers can set: threads, autocast, default dtype and device."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from hcm_torch.errors import HcmError
from hcm_torch.ops.workers import is_forked_process

_RANDOM_FACTORIES = (torch.rand, torch.randn)  # Their values, not only their rounding, depend on the dtype.


@cache
def _get_thread_count_setters() -> list[Callable[[int], Any]]:
    """Return the functions of torch's own OpenMP and MKL that set the thread count of the calling thread alone."""
    library = ctypes.CDLL(torch._C.__file__)
    if not hasattr(library, "omp_set_num_threads"):
        return []
    names = ("omp_set_num_threads", "MKL_Set_Num_Threads_Local")
    return [getattr(library, name) for name in names if hasattr(library, name)]


def can_limit_threads() -> bool:
    return bool(_get_thread_count_setters())


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Run the calling thread's operations serially, if `can_limit_threads`.

    `torch.set_num_threads` would also change the count of every thread that starts using torch afterward.
    """
    thread_count = torch.get_num_threads()  # This also runs torch's lazy initialization, which would undo the limit.
    for set_thread_count in _get_thread_count_setters():
        set_thread_count(1)
    try:
        yield
    finally:
        for set_thread_count in _get_thread_count_setters():
            set_thread_count(thread_count)


def _contains_float64(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_contains_float64, value))
    if isinstance(value, np.ndarray):
        return bool(value.dtype == np.float64)
    return value is torch.float64 or (isinstance(value, torch.Tensor) and value.dtype == torch.float64)


class _Float32Default(TorchFunctionMode):
    """Converts to float32 each result that is float64 only because of the process-wide default dtype."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _RANDOM_FACTORIES:
            kwargs = {"dtype": torch.float32} | kwargs
        result = function(*args, **kwargs)
        if not isinstance(result, torch.Tensor) or result.dtype != torch.float64 or function is torch.Tensor.double:
            return result
        return result if _contains_float64([args, list(kwargs.values())]) else result.float()


@contextmanager
def isolate_torch_state() -> Iterator[None]:
    """Compute in inference mode and float32, whatever autocast and defaults the caller has set.

    Other threads are not affected. A forked process computes serially, because its OpenMP threads no longer exist.
    """
    default_dtype = torch.get_default_dtype()
    if default_dtype not in (torch.float32, torch.float64):
        raise HcmError(f"torch's default dtype is {default_dtype}: expected torch.float32 or torch.float64")
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode())
        for device_type in "cpu", "cuda":
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        if default_dtype == torch.float64:
            stack.enter_context(_Float32Default())
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        if is_forked_process():
            stack.enter_context(limit_to_one_thread())
        yield
