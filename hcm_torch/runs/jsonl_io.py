"""JSON Lines files that grow during a run, and that a kill may truncate at any byte."""

import json
import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any


def encode_lines(values: Iterable[Any]) -> bytes:
    return "".join(json.dumps(value) + "\n" for value in values).encode("ascii")


def append_lines(path: Path, lines: bytes) -> None:
    """Append all of `lines` or, if the disk is full, none."""
    remaining = memoryview(lines)
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        try:
            while remaining:
                remaining = remaining[file.write(remaining) :]
        except OSError as error:
            file.truncate(size)
            raise OSError(error.errno, error.strerror, str(path)) from None


def read_complete_lines(path: Path) -> Iterator[bytes]:
    """Yield the newline-terminated lines of `path`. A missing file has none."""
    if path.is_file():
        with path.open("rb") as lines:
            yield from (line for line in lines if line.endswith(b"\n"))


def truncate_lines(path: Path, line_count: int | None = None) -> None:
    """Keep the first `line_count` complete lines of `path`; None keeps all complete lines."""
    os.truncate(path, sum(map(len, islice(read_complete_lines(path), line_count))))


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty one if the file is missing or contains something else."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}
