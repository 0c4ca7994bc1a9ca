"""Locks between processes, none of which outlives a holder that is killed."""

__lazy_modules__ = ["filelock"]

import fcntl
import math
import os
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import SoftFileLease

from turnout.base.claims import claimed
from turnout.base.remote import RemotePath

LEASE_SECONDS = 30
_POLL_SECONDS = 0.05


class ReadLock:
    """Keeps `unread` from passing for a file, until this object is released or gone. It needs no right to write."""

    def __init__(self, path: Path) -> None:
        # A bucket has no locks.
        descriptor = os.open(os.devnull if isinstance(path, RemotePath) else path, os.O_RDONLY)
        self.release = weakref.finalize(self, os.close, descriptor)
        with suppress(OSError):  # A file system without flock can still be read.
            fcntl.flock(descriptor, fcntl.LOCK_SH)


@contextmanager
def unread(path: Path) -> Iterator[None]:
    """Keep new readers waiting meanwhile. Raises `BlockingIOError` if the file has a `ReadLock`."""
    with path.open("r+b") as file:
        _flock(file.fileno())
        yield


@contextmanager
def exclusive(path: Path, seconds: float) -> Iterator[Callable[[], bool]]:
    """Hold a lock file, and give a test of whether it is still held. Raises `TimeoutError` after `seconds` of waiting.

    Without flock, the lock is a lease that a thread renews. Another process takes over one that it has seen go
    unrenewed for `LEASE_SECONDS`, so a holder that was suspended for that long has lost it. So it is in a bucket.
    """
    if isinstance(path, RemotePath):
        with claimed(path, LEASE_SECONDS) as held:
            yield held
        return
    with path.open("ab") as file:
        deadline = time.monotonic() + seconds
        while True:
            try:
                supported = _flock(file.fileno(), wait=seconds == math.inf)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise TimeoutError(path) from None
                time.sleep(_POLL_SECONDS)
        if supported:
            yield lambda: True
            return
    lease = SoftFileLease(f"{path}-lease", lease_duration=LEASE_SECONDS, thread_local=False)
    with lease.acquire(timeout=1.2 * LEASE_SECONDS + seconds):
        yield lambda: lease.compromise is None


def _flock(descriptor: int, *, wait: bool = False) -> bool:
    """Take an exclusive lock. False if the file system has none: each kind says so in its own way."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True
