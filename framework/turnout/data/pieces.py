"""Pieces of data that were fetched or unpacked, in a cache that a machine's ranks share and that a limit bounds."""

import math
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property
from typing import Any

from turnout.base.errors import UserError
from turnout.base.locations import cache_folder
from turnout.base.locks import exclusive
from turnout.base.requests import refuse_to_wait

SMALL_PIECE, LARGE_PIECE = 2**18, 2**21
"""Bytes of a remote file. A compressed shard is one piece."""
_KEPT_OF_FULL = 0.9
"""Making room takes a look at every piece, so it makes more than one needs."""
_LOCK_DIGITS = 3


class Pieces:
    """The pieces that were read longest ago make room for new ones."""

    size = SMALL_PIECE
    """Of the pieces of remote files. With 0, samples are fetched alone and not kept."""

    def __init__(self, limit: int | None = None) -> None:
        self._given = limit

    @cached_property
    def limit(self) -> int:
        return self._given or (shutil.disk_usage(self._folder).free + sum(size for _, size, _ in self._scan())) // 2

    def read(self, key: str, start: int, stop: int, make: Callable[[], bytes]) -> bytes:
        """Some bytes of the piece with a hexadecimal key. One process makes it, while the others that need it wait."""
        path = f"{self._folder}/{key}"
        if (found := _read(path, start, stop)) is not None:
            return found
        refuse_to_wait()
        with self._lock(key[:_LOCK_DIGITS]):
            if (found := _read(path, start, stop)) is not None:
                return found
            content = make()
            try:
                self._keep(path, content)
            except OSError as error:
                raise UserError(
                    f"Cannot write to {self._folder}: {error.strerror}. Lower data.cache_limit, or set TURNOUT_CACHE "
                    "to a folder with room."
                ) from error
            return content[start:stop]

    def _keep(self, path: str, content: bytes) -> None:
        if len(content) > self.limit:
            raise UserError(f"data.cache_limit: one shard needs {len(content):,} bytes. Raise the limit above that.")
        with open(draft := f"{path}.draft", "wb") as file:  # noqa: PTH123
            with self._lock("room"):
                self._make_room(len(content))
                file.truncate(len(content))  # It counts from now on.
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):  # A small cache may have dropped it already.
            os.replace(draft, path)  # noqa: PTH105

    def _make_room(self, size: int) -> None:
        """The count only ever errs upwards, and is made exact whenever it reaches the limit."""
        with cache_folder("locks").joinpath("pieces-count").open("a+b", buffering=0) as count:
            used = int(os.pread(count.fileno(), 32, 0) or self.limit)
            if used + size > self.limit:
                pieces = sorted(self._scan())
                used = sum(size for _, size, _ in pieces)
                for _, own, path in pieces if used + size > self.limit else ():
                    if used + size > _KEPT_OF_FULL * self.limit and own:
                        used -= own
                        with suppress(FileNotFoundError):
                            os.unlink(path)  # noqa: PTH108
            count.truncate(0)
            count.write(b"%d" % (used + size))

    def _scan(self) -> Iterator[tuple[int, int, str]]:
        with os.scandir(self._folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    yield entry.stat().st_mtime_ns, entry.stat().st_size, entry.path

    @cached_property
    def _folder(self) -> str:
        """As text, since a `Path` would cost more than reading a sample does."""
        return str(cache_folder("pieces"))

    def _lock(self, name: str) -> AbstractContextManager[Any]:
        return exclusive(cache_folder("locks") / f"pieces-{name}", math.inf)


def _read(path: str, start: int, stop: int) -> bytes | None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return None
    try:
        os.utime(descriptor)
        return os.pread(descriptor, stop - start, start)
    finally:
        os.close(descriptor)


_current: ContextVar[Pieces] = ContextVar("pieces")


def current_pieces() -> Pieces:
    """Those of the run whose data is being opened, under its `data.cache_limit`. A stream keeps them from then on."""
    return _current.get(None) or Pieces()


@contextmanager
def opening_with(pieces: Pieces) -> Iterator[None]:
    token = _current.set(pieces)
    try:
        yield
    finally:
        _current.reset(token)
