"""The main module of the child processes that `processes.py` starts.

Standard input carries pickled functions. Its end means that the parent has exited, however that happened, and the
child then kills its own process group, which contains every process that it started.
"""

import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import BinaryIO, NoReturn

from hcm_torch.runs.exit_status import FAILURE, configure_console, format_error, run_and_exit
from hcm_torch.runs.startup import retain_freed_memory

RUN_ONCE = "run"  # The function returns the exit status, and the child shares the parent's console.
SERVE = "serve"  # Each function returns an iterable, whose items are sent on standard output.

ITEM = "item"
DONE = "done"
ERROR = "error"


def _read_requests(pipe: BinaryIO, requests: SimpleQueue[bytes]) -> NoReturn:
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            requests.put(pickle.load(pipe))
    if hasattr(os, "killpg"):
        os.killpg(0, signal.SIGKILL)
    os._exit(FAILURE)


def _serve_requests(requests: SimpleQueue[bytes]) -> NoReturn:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Printed text must not enter the replies.
    configure_console()

    def send_reply(kind: str, value: object = None) -> None:
        with suppress(BrokenPipeError):  # The parent has exited, and `_read_requests` is about to end this process.
            replies.write(pickle.dumps((kind, value)))
            replies.flush()

    while True:
        request = requests.get()
        try:
            for item in pickle.loads(request)():
                send_reply(ITEM, item)
        except Exception as error:
            send_reply(ERROR, format_error(error))
        else:
            send_reply(DONE)


def main() -> None:
    retain_freed_memory()
    requests: SimpleQueue[bytes] = SimpleQueue()
    pipe = os.fdopen(os.dup(sys.stdin.fileno()), "rb")  # A blocked read on sys.stdin would abort interpreter shutdown.
    threading.Thread(target=_read_requests, args=(pipe, requests), daemon=True).start()
    if sys.argv[1] == SERVE:
        _serve_requests(requests)
    run_and_exit(lambda: pickle.loads(requests.get())())


if __name__ == "__main__":
    main()
