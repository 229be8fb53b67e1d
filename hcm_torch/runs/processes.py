"""Child processes that do not outlive their parent, even when it is killed with SIGKILL.

Each child leads its own process group and watches a pipe from its parent; see `child_process.py`.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any, TypeVar

from hcm_torch.errors import HcmError
from hcm_torch.runs import child_process
from hcm_torch.runs.exit_status import TerminationRequest
from hcm_torch.runs.resources import ResourceAllocation

SHUTDOWN_TIMEOUT_SECONDS = 20

Item = TypeVar("Item")


class ProcessDiedError(HcmError):
    """A child process ended without reporting a result. A negative `status` is the signal that killed it."""

    def __init__(self, status: int) -> None:
        message = f"the process exited with status {status}"
        if status < 0:
            signal_name = signal.Signals(-status).name
            message = f"killed by {signal_name}" + ("; out of memory?" if signal_name == "SIGKILL" else "")
        super().__init__(message)
        self.status = status


class WorkerProcess:
    """A child process, restricted to `allocation`, that runs picklable functions one after another."""

    def __init__(self, allocation: ResourceAllocation, working_directory: Path | None = None) -> None:
        self.allocation = allocation
        self._process = _start_child(child_process.SERVE, allocation.environment, working_directory)
        if allocation.cores:
            os.sched_setaffinity(self._process.pid, allocation.cores)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def stream_items(self, function: Callable[[], Iterable[Item]]) -> Iterator[Item]:
        """Start `function` in the worker now, and return an iterator over the items of its result.

        The iterator raises HcmError if `function` raises, and ProcessDiedError if the worker dies.
        """
        _send_function(self._process, function)
        return self._receive_items()

    def close(self) -> None:
        _kill_process_group(self._process)

    def _receive_items(self) -> Iterator[Any]:
        assert self._process.stdout
        while True:
            try:
                kind, value = pickle.load(self._process.stdout)
            except (EOFError, pickle.UnpicklingError):
                raise ProcessDiedError(self._process.wait()) from None
            if kind == child_process.DONE:
                return
            if kind == child_process.ERROR:
                raise HcmError(value)
            yield value


def interleave_worker_streams(
    functions: Sequence[Callable[[], Iterable[Item]]], allocations: Sequence[ResourceAllocation]
) -> Generator[Item, None, None]:
    """Run each of `functions` in its own worker, and yield their items in round-robin order. No item may be None."""
    with ExitStack() as stack:
        workers = [stack.enter_context(closing(WorkerProcess(allocation))) for allocation in allocations]
        streams = [worker.stream_items(function) for worker, function in zip(workers, functions, strict=True)]
        for items in zip_longest(*streams):
            yield from (item for item in items if item is not None)


def run_in_process_group(function: Callable[[], int]) -> int:
    """Return the exit status of `function`, run in a child whose descendants are killed when it or this process ends.

    Ctrl-C and SIGTERM are forwarded, and the child has SHUTDOWN_TIMEOUT_SECONDS to handle them.
    """
    process = _start_child(child_process.RUN_ONCE, {}, None)
    try:
        _send_function(process, function)
        status = process.wait()
    except KeyboardInterrupt as interruption:
        process.send_signal(signal.SIGTERM if isinstance(interruption, TerminationRequest) else signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            if (status := process.wait(SHUTDOWN_TIMEOUT_SECONDS)) >= 0:
                return status
        raise
    finally:
        _kill_process_group(process)
    if status < 0:
        raise ProcessDiedError(status)
    return status


def _start_child(mode: str, environment: Mapping[str, str], working_directory: Path | None) -> subprocess.Popen[bytes]:
    # With the parent's search path, the child also finds a checkout that is not installed.
    search_path = os.pathsep.join(dict.fromkeys(map(os.path.abspath, sys.path)))
    return subprocess.Popen(
        [sys.executable, "-P", "-m", child_process.__name__, mode],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE if mode == child_process.SERVE else None,
        cwd=working_directory,
        env={**os.environ, **environment, "PYTHONPATH": search_path},
        process_group=0,
    )


def _send_function(process: subprocess.Popen[bytes], function: Callable[[], Any]) -> None:
    """The function is pickled twice, so that its modules are imported by the child's main thread."""
    assert process.stdin
    with suppress(BrokenPipeError):  # The caller learns of the child's death from its exit status.
        process.stdin.write(pickle.dumps(pickle.dumps(function)))
        process.stdin.flush()


def _kill_process_group(process: subprocess.Popen[bytes]) -> None:
    if hasattr(os, "killpg"):
        with suppress(ProcessLookupError, PermissionError):  # macOS raises the latter for a group of zombies.
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()
    for pipe in filter(None, (process.stdin, process.stdout)):
        with suppress(BrokenPipeError):
            pipe.close()
