"""Exit statuses, and the one-line message that reports a failure."""

import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

from hcm_torch.errors import HcmError

SUCCESS = 0
FAILURE = 1
UNREADABLE_INPUTS = 3
INTERRUPTED = 128 + signal.SIGINT
TERMINATED = 128 + signal.SIGTERM


class TerminationRequest(KeyboardInterrupt):
    """SIGTERM, raised in the main thread. Libraries clean up after it as they do after Ctrl-C."""


def run_with_exit_status(function: Callable[[], int]) -> int:
    """Return the status of `function`; an exception becomes a status and a last line on standard error."""
    try:
        return function()
    except KeyboardInterrupt as interruption:
        print(
            "\nerror: interrupted; to continue, repeat the command with the same out and resume=true", file=sys.stderr
        )
        return TERMINATED if isinstance(interruption, TerminationRequest) else INTERRUPTED
    except Exception as error:
        report_error(error)
        return FAILURE


def run_and_exit(function: Callable[[], int]) -> NoReturn:
    """Run `function` as the whole process."""
    configure_console()
    signal.signal(signal.SIGTERM, _raise_termination_request)
    status = run_with_exit_status(function)
    gc.freeze()  # Skips a collection over all of torch's objects at interpreter shutdown.
    sys.exit(status)


def configure_console() -> None:
    """Flush each line, and escape the characters that the console's encoding lacks."""
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace", line_buffering=True)  # type: ignore[union-attr]


def report_error(error: BaseException) -> None:
    """Print `error` on standard error, after its traceback if HCM_TRACEBACK is set."""
    if os.environ.get("HCM_TRACEBACK"):
        traceback.print_exception(error)
    print(f"error: {format_error(error)}", file=sys.stderr)


def format_error(error: BaseException) -> str:
    """Return the cause of `error` as one line."""
    message = str(error)
    if isinstance(error, OSError) and error.strerror:
        message = f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    elif not isinstance(error, HcmError):
        message = f"{type(error).__name__}: {message} (HCM_TRACEBACK=1 prints the traceback)"
    return " ".join(line.strip() for line in message.splitlines() if line.strip())


def _raise_termination_request(signal_number: int, frame: FrameType | None) -> None:
    raise TerminationRequest
