"""Process-wide tuning for the commands and their worker processes."""

import ctypes
import gc
import mmap
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD = -1  # from malloc.h
M_MMAP_MAX = -4
MADV_HUGEPAGE = 14  # from mman.h
HEAP_BLOCK_SIZE = 16 << 20
HUGE_HEAP_SIZE = 896 << 20  # of address space; only the pages that are used become resident


def _reserve_huge_page_heap(libc: ctypes.CDLL) -> None:
    """Grow the heap by `HUGE_HEAP_SIZE`, and let the kernel back that range with transparent huge pages."""
    libc.malloc.restype = ctypes.c_size_t
    addresses = [libc.malloc(HEAP_BLOCK_SIZE) for _ in range(HUGE_HEAP_SIZE // HEAP_BLOCK_SIZE)]
    for address in filter(None, addresses):
        offset = address % mmap.PAGESIZE
        libc.madvise(ctypes.c_void_p(address - offset), ctypes.c_size_t(HEAP_BLOCK_SIZE + offset), MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(address))


def retain_freed_memory() -> None:
    """Stop glibc from unmapping each large tensor; the page faults of the next allocation take a fifth of a run."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, HUGE_HEAP_SIZE + (128 << 20))
        _reserve_huge_page_heap(libc)


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Wrap the first import of torch, whose objects are permanent, and exclude them from later collections."""
    if "torch" in sys.modules:  # Freezing again in a reused worker would retain the previous job's garbage.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
