import platform
import subprocess
import sys

import pytest

PROBE = """
import ctypes, turnout
from turnout.base import heap

turnout.tune_process()
heap._LEAST_SECONDS = 0
libc, tidier = heap.glibc(), heap.Heap()
libc.free.argtypes = [ctypes.c_void_p]
# Enough of them that the last small chunks come from the top of the heap, and lie between the large ones.
early = [libc.malloc(1000) for _ in range(2000)]
chunks = [libc.malloc(size) for _ in range(6) for size in (2**24, 1000)]
for chunk in chunks:
    libc.free(chunk)
for _ in range(2):
    libc.free(large := libc.malloc(2**25))
    print(large < max(chunks))
    tidier.tidy()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the cache is glibc's")
def test_holes_that_cached_chunks_kept_apart_are_joined():
    assert subprocess.check_output([sys.executable, "-c", PROBE], text=True).split() == ["False", "True"]
