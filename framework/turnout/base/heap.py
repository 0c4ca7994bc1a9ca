"""Keeping glibc's heap in one piece from one pass to the next.

A pass leaves a few hundred small chunks in its thread's cache, scattered among the holes of its activations. They keep
those holes from joining, so that the next pass needs new memory for half of its tensors.
"""

import ctypes
import platform
import threading
import time
from collections import deque

_CACHED_SIZES, _CACHED_OF_EACH = range(24, 1033, 16), 7
_LEAST_SECONDS = 0.5
"""Between two tidyings. One takes a millisecond, and a pass that is quicker than this has little memory to lose."""


class Heap:
    def __init__(self) -> None:
        self._libc, self._tidied = glibc(), time.monotonic()

    def tidy(self) -> None:
        """glibc empties a cache only when its thread ends, so the chunks are taken out here and freed in another."""
        if self._libc is None or time.monotonic() < self._tidied + _LEAST_SECONDS:
            return
        chunks = [ctypes.c_void_p(self._libc.malloc(size)) for size in _CACHED_SIZES for _ in range(_CACHED_OF_EACH)]
        freeing = threading.Thread(target=deque, args=(map(self._libc.free, chunks), 0))
        freeing.start()
        freeing.join()
        self._tidied = time.monotonic()


def glibc() -> ctypes.CDLL | None:
    if platform.libc_ver()[0] != "glibc":
        return None
    libc = ctypes.CDLL(None)
    libc.malloc.argtypes, libc.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
    return libc
