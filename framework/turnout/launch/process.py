"""Allocator settings for the whole process. The command line applies them for good, and an import never does.

By default glibc gives a step's memory back to the system, and the next step faults all of it in again.
"""

import ctypes
import mmap
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from turnout.base.heap import glibc

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_KEEP = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1}
_GIVE_BACK = {_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**26}
"""Where glibc's own adaptive settings end up in a process that frees large blocks."""
_MOST_HUGE_HEAP = 2**35


@cache
def tune_process() -> None:
    """Make glibc keep freed memory, on huge pages, so that each step reuses the memory of the last."""
    if libc := glibc():
        for setting in _KEEP.items():
            libc.mallopt(*setting)
        _use_huge_pages(libc)


@contextmanager
def tuned_meanwhile() -> Iterator[None]:
    """`tune_process` for a while, after which the memory goes back. A process that was tuned before stays so."""
    tuned_before = tune_process.cache_info().currsize
    tune_process()
    try:
        yield
    finally:
        if not tuned_before and (libc := glibc()):
            tune_process.cache_clear()
            for setting in _GIVE_BACK.items():
                libc.mallopt(*setting)
            libc.malloc_trim(ctypes.c_size_t(0))


def _use_huge_pages(libc: ctypes.CDLL) -> None:
    """Grow the heap ahead of need, and advise huge pages for it. That takes addresses, and no memory until used."""
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    overcommit = Path("/proc/sys/vm/overcommit_memory")
    if any(limit != resource.RLIM_INFINITY for limit in limits) or not overcommit.exists():
        return
    if overcommit.read_text().strip() == "2":  # Here, as under a limit, addresses count as memory.
        return
    size = min(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2, _MOST_HUGE_HEAP)
    if block := libc.malloc(size):
        libc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))
