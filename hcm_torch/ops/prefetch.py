"""An ordered, bounded `map` on a thread pool."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

import torch

Input = TypeVar("Input")
Output = TypeVar("Output")


def split_into_chunks(items: Iterable[Input], chunk_size: int) -> Iterator[list[Input]]:
    """Yield consecutive lists of `chunk_size` items; the last may be shorter."""
    iterator = iter(items)
    return iter(lambda: list(islice(iterator, chunk_size)), [])


def map_with_prefetch(
    function: Callable[[Input], Output], items: Iterable[Input], worker_count: int, prefetch_count: int
) -> Iterator[Output]:
    """Yield `function(item)` in input order, using `worker_count` threads and prefetching `prefetch_count` items.

    `items` is iterated in the calling thread. If torch is limited to one thread, everything runs there.
    """
    if torch.get_num_threads() == 1:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(worker_count)
    pending: deque[Future[Output]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > prefetch_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
