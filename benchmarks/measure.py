"""Timing of Python subprocesses, and Markdown tables."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Measurement:
    seconds: float  # wall time, including start-up
    megabytes: float  # peak resident memory of the largest process
    output: str


def run_python(
    *arguments: object, core_count: int | None = None, environment: dict[str, str] | None = None
) -> Measurement:
    """Run `python arguments` in the repository on `core_count` cores, or on all. Linux only."""
    cores = sorted(os.sched_getaffinity(0))[:core_count]
    thread_limit = {"OMP_NUM_THREADS": str(core_count)} if core_count else {}
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start_time = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=REPOSITORY_ROOT,
            env=os.environ | thread_limit | (environment or {}),
            stdout=stdout,
            stderr=stderr,
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        process.returncode = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            raise RuntimeError(f"{process.args} exited with status {process.returncode}:\n{stderr.read()[-2000:]}")
        return Measurement(seconds, usage.ru_maxrss / 1024, stdout.read())


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, flushing each row as `rows` yields it."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|---|{'---:|' * (len(header) - 1)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
