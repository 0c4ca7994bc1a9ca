"""The streams that most sources are made of: memory-mapped files, and several streams end to end."""

import mmap
import os
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import DTypeLike, NDArray

from turnout.base.errors import UserError
from turnout.base.remote import RemotePath
from turnout.base.storage import reading
from turnout.contracts.source import Ids, Part, TokenStream
from turnout.data.fetching import RemoteBytes
from turnout.data.pieces import current_pieces, opening_with


class MappedFile:
    """A file that is mapped when it is read. Each map holds a descriptor, so only the latest used are kept.

    A remote file's `bytes` can only be indexed, and each use of them is a request. `sample` goes through the cache.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path):
            self._version = _version(path.stat())
            self._remote = RemoteBytes(path, current_pieces()) if isinstance(path, RemotePath) else None
        self.size = self._version[0]
        if not self.size:
            raise UserError(f"{path} is empty. Remove it, or write it again.")

    def sample(self, start: int, stop: int) -> NDArray[np.uint8]:
        return self.bytes[start:stop] if self._remote is None else self._remote.sample(start, stop)

    @property
    def bytes(self) -> NDArray[np.uint8]:
        if self._remote is not None:
            return cast(NDArray[np.uint8], self._remote)
        mapped = _map(self)
        try:
            # A map outlives its file's name, so a file that is only moved or deleted is still read.
            same = _version(self.path.stat()) == self._version
        except OSError:
            same = True
        # Touching a page past the end of a file that has shrunk would kill the process without a word.
        if not (same and len(mapped) == mapped.size() == self.size):
            raise UserError(f"{self.path} changed while it was being read. Restore it, or start a new run.")
        return np.frombuffer(mapped, np.uint8)


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def release_pages() -> None:
    """Drop the maps that are not in use, so that a pass over large files does not count as the process's memory."""
    _map.cache_clear()


@lru_cache(maxsize=128)
def _map(file: MappedFile) -> mmap.mmap:
    with reading(file.path), file.path.open("rb") as opened:
        if not os.fstat(opened.fileno()).st_size:
            raise UserError(f"{file.path} changed while it was being read. Restore it, or start a new run.")
        return mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)


class TokenFile(TokenStream):
    """Ids of one dtype that fill a file from the byte `offset` on. `length` is how many a header promises."""

    def __init__(self, path: Path, dtype: DTypeLike, offset: int = 0, length: int | None = None) -> None:
        self.name, self._file, self.dtype, self.header_bytes = str(path), MappedFile(path), np.dtype(dtype), offset
        self.files = [path]
        self.length, spare = divmod(self._file.size - offset, self.dtype.itemsize)
        if length is not None and (spare or self.length != length):
            raise UserError(
                f"{path} should hold {length:,} tokens in {offset + length * self.dtype.itemsize:,} bytes, "
                f"but has {self._file.size:,} bytes. It is cut short or damaged: copy or write it again."
            )
        if spare:
            raise UserError(
                f"{path} has {self._file.size:,} bytes, which is not a whole number of {self.dtype.name} ids. "
                "It is cut short, or has another dtype."
            )

    def read(self, start: int, stop: int) -> Ids:
        width = self.dtype.itemsize
        return self._file.sample(self.header_bytes + start * width, self.header_bytes + stop * width).view(self.dtype)

    def windows(self, starts: NDArray[np.int64], length: int) -> Ids:
        return (
            super().windows(starts, length)
            if self.remote
            else sliding_window_view(self.read(0, self.length), length)[starts]
        )


class Deferred(TokenStream):
    """A file that is not opened until it is read, so that a run on many does not wait for each one's header."""

    def __init__(self, path: Path, length: int, opening: Callable[[], TokenStream]) -> None:
        """`length` is what the file must have if it is laid out like those that were opened."""
        self.name, self.files, self.length = str(path), [path], length
        self._opening, self._pieces, self._lock = opening, current_pieces(), threading.Lock()
        self._stream: TokenStream | None = None

    def read(self, start: int, stop: int) -> Ids:
        return (self._stream or self._open()).read(start, stop)

    def _open(self) -> TokenStream:
        with self._lock, opening_with(self._pieces), reading(self.files[0]):
            stream = self._stream or self._opening()
            if stream.length != self.length:
                raise UserError(
                    f"{self.name} is not laid out like the first of its files: it has {stream.length:,} tokens, where "
                    f"its size meant {self.length:,}. Write the files alike, or list each kind as a source of its own."
                )
            self._stream = stream
        return stream


class Concatenation(TokenStream):
    """Streams end to end, with nothing between them."""

    def __init__(self, name: str, parts: Sequence[TokenStream]) -> None:
        self.name, self._parts = name, [part for part in parts if part.length]
        self._bounds = np.array([0, *accumulate(part.length for part in self._parts)])
        self.length, self.files = int(self._bounds[-1]), [file for part in self._parts for file in part.files]

    def parts(self) -> Sequence[Part]:
        return [Part(part.name, *span) for part, span in zip(self._parts, pairwise(self._bounds.tolist()), strict=True)]

    def _part_at(self, offset: int) -> tuple[TokenStream, int]:
        index = int(self._bounds.searchsorted(offset, "right")) - 1
        return self._parts[index], offset - int(self._bounds[index])

    def read(self, start: int, stop: int) -> Ids:
        part, inside = self._part_at(start)
        if stop - start <= part.length - inside:
            return part.read(inside, inside + stop - start)
        ids, filled = np.empty(stop - start, np.int64), 0
        while filled < len(ids):
            part, inside = self._part_at(start + filled)
            count = min(len(ids) - filled, part.length - inside)
            ids[filled : filled + count] = part.read(inside, inside + count)
            filled += count
        return ids

    def windows(self, starts: NDArray[np.int64], length: int) -> Ids:
        return self._parts[0].windows(starts, length) if len(self._parts) == 1 else super().windows(starts, length)

    def locate(self, offset: int) -> str:
        part, inside = self._part_at(offset)
        return part.locate(inside)
