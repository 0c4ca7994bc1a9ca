"""A lock in a bucket, which has only conditional writes to make one of.

Each holder creates the object with the next number, which one alone can do, and keeps writing to it. The highest number
holds the lock. No clocks are compared: a claim has run out when the one who wants it has seen it go unwritten.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count

from turnout.base.errors import UserError
from turnout.base.remote import RemotePath

_RELEASED = b"released"
_RENEWALS = 10
"""In the time of a lease."""


@contextmanager
def claimed(folder: RemotePath, lease: float) -> Iterator[Callable[[], bool]]:
    """Gives a test of whether it is still held. Raises `TimeoutError` if another process is alive and holds it."""
    earlier, token = _claims(folder), os.urandom(8).hex()
    if earlier:
        _outwait(earlier[-1], lease)
    own = folder / f"{int(earlier[-1].name) + 1 if earlier else 1:08d}"
    try:
        own.create(token.encode())
    except FileExistsError:
        raise TimeoutError(str(folder)) from None
    with suppress(FileExistsError):
        own.create(b"a second holder")
        own.unlink()
        raise UserError(f"The store of {folder.parent} ignores conditional writes, which keep two launches apart.")

    def held() -> bool:
        return _claims(folder)[-1:] == [own]

    def renew() -> None:
        for beat in count():
            if done.wait(lease / _RENEWALS):
                return
            with suppress(UserError, OSError):
                own.write_bytes(f"{token} {beat}".encode())

    if not held():  # Others have come and gone while this one waited.
        raise TimeoutError(str(folder))
    done, renewer = threading.Event(), threading.Thread(target=renew, name="turnout-claim", daemon=True)
    renewer.start()
    try:
        for claim in earlier:
            claim.unlink()
        yield held
    finally:
        done.set()
        renewer.join(lease)
        if not renewer.is_alive():  # In an outage the claim is left to run out.
            with suppress(UserError, OSError):
                own.write_bytes(_RELEASED)


def _claims(folder: RemotePath) -> list[RemotePath]:
    return sorted(folder / file.name for file in folder.listed().walk_files() if file.name.isdigit())


def _outwait(claim: RemotePath, lease: float) -> None:
    try:
        seen, began = claim.read_bytes(), time.monotonic()
        while seen != _RELEASED and time.monotonic() < began + lease:
            time.sleep(lease / _RENEWALS / 2)
            if (now := claim.read_bytes()) not in (seen, _RELEASED):
                raise TimeoutError(str(claim.parent))
            seen = now
    except FileNotFoundError:
        raise TimeoutError(str(claim.parent)) from None
