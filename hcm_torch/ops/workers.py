"""The pool of worker processes, and calls whose arrays travel through shared memory. Workers do not import torch."""

import mmap
import multiprocessing
import os
import pickle
import signal
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

MIN_IMAGES_FOR_WORKERS = 25  # Fewer do not repay the start of the processes.
IMAGES_PER_WORKER_TASK = 8
PARENT_POLL_SECONDS = 0.5
BUFFER_ALIGNMENT = 64
WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # glibc then reuses the memory of one task for the next, without page faults.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}
_IMPORTING_PID = os.getpid()

Output = TypeVar("Output")


def is_forked_process() -> bool:
    """Whether this process was forked after the import, and so has inherited thread pools without their threads."""
    return os.getpid() != _IMPORTING_PID


def initialize_worker(parent_pid: int) -> None:
    """Ignore SIGINT, which the parent handles, and exit when the parent has gone; loky's workers would wait forever."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(PARENT_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def start_worker_pool(process_count: int) -> Executor | None:
    """Return the reusable pool, or None for fewer than two processes and in a daemonic or forked process."""
    if process_count < 2 or multiprocessing.current_process().daemon or is_forked_process():
        return None
    from loky import get_reusable_executor  # Importing it takes 0.1 s.

    pool: Executor = get_reusable_executor(
        process_count, timeout=60, initializer=initialize_worker, initargs=(os.getpid(),), env=WORKER_ENVIRONMENT
    )
    pool.submit(int)  # Start the workers while the caller prepares their first tasks.
    return pool


class _Mapping(mmap.mmap):
    """A copy-on-write mapping of an anonymous file, which other processes can open as `path` while it exists."""

    path: str
    address: int

    @classmethod
    def from_path(cls, path: str) -> "_Mapping":
        descriptor = os.open(path, os.O_RDONLY)
        mapping = cls(descriptor, 0, access=mmap.ACCESS_COPY)
        weakref.finalize(mapping, os.close, descriptor)
        mapping.path = _get_descriptor_path(descriptor)
        mapping.address = np.frombuffer(mapping, np.uint8).ctypes.data
        return mapping


def _get_descriptor_path(descriptor: int) -> str:
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def _find_mapping(buffer: Any) -> _Mapping | None:
    """Return the mapping that owns the memory of an array or a memoryview, if one does."""
    while buffer is not None and not isinstance(buffer, _Mapping):
        buffer = buffer.obj if isinstance(buffer, memoryview) else getattr(buffer, "base", None)
    return buffer


@dataclass(frozen=True)
class _SharedValue:
    """A pickled value whose arrays are in anonymous files."""

    content: bytes
    buffers: list[tuple[str, int, int]]  # path, offset and byte count

    @classmethod
    def from_value(cls, value: Any, path: str, reuse_mappings: bool) -> "_SharedValue":
        """Write the arrays of `value` to `path`; with `reuse_mappings`, only those that are not yet shared."""
        pickle_buffers: list[pickle.PickleBuffer] = []
        content = pickle.dumps(value, protocol=5, buffer_callback=pickle_buffers.append)
        buffers = []
        size = 0
        with open(path, "wb") as file:
            for pickle_buffer in pickle_buffers:
                view = pickle_buffer.raw()
                if reuse_mappings and (mapping := _find_mapping(memoryview(pickle_buffer))) is not None:
                    offset = np.frombuffer(view, np.uint8).ctypes.data - mapping.address
                    buffers.append((mapping.path, offset, view.nbytes))
                else:
                    size += file.write(bytes(BUFFER_ALIGNMENT - size % BUFFER_ALIGNMENT))
                    buffers.append((path, size, view.nbytes))
                    size += file.write(view)
        return cls(content, buffers)

    def load(self) -> Any:
        mappings = {path: memoryview(_Mapping.from_path(path)) for path in {path for path, _, _ in self.buffers}}
        views = [mappings[path][offset : offset + size] for path, offset, size in self.buffers]
        return pickle.loads(self.content, buffers=views)


def _run_task(task: _SharedValue, output_path: str, working_directory: str) -> _SharedValue:
    os.chdir(working_directory)  # A reused worker must resolve relative paths as its parent does now.
    function, argument = task.load()
    return _SharedValue.from_value(function(argument), output_path, reuse_mappings=False)


def supports_shared_calls() -> bool:
    """Whether `call_in_worker` works here: it needs Linux's anonymous files, and /proc to open them."""
    return hasattr(os, "memfd_create") and os.access(f"/proc/{os.getpid()}/fd", os.R_OK)


def call_in_worker(pool: Executor, function: Callable[[Any], Output], argument: Any) -> Output:
    """Return `function(argument)`, computed in a process of `pool`.

    The arrays of the result map shared memory, and hold two file descriptors until all of them are released. Passed
    unmodified to a later call, they are not copied. Unlike /dev/shm, anonymous files have no size limit of their own
    and cannot outlive the processes.
    """
    descriptors = [os.memfd_create("hcm_torch") for _ in range(2)]
    input_path, output_path = map(_get_descriptor_path, descriptors)
    try:
        task = _SharedValue.from_value((function, argument), input_path, reuse_mappings=True)
        output: Output = pool.submit(_run_task, task, output_path, os.getcwd()).result().load()
        return output
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
