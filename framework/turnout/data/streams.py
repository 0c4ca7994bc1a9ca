"""The streams that most sources are made of: memory-mapped files, and several streams end to end."""

import mmap
import os
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import DTypeLike, NDArray

from turnout.base.errors import UserError
from turnout.base.storage import reading
from turnout.contracts.source import Ids, Part, TokenStream


class MappedFile:
    """A file that is mapped when it is read. Each map holds a descriptor, so only the latest used are kept."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path):
            self._version = _version(path.stat())
        self.size = self._version[0]
        if not self.size:
            raise UserError(f"{path} is empty. Remove it, or write it again.")

    @property
    def bytes(self) -> NDArray[np.uint8]:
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
        self.name, self._file, self.dtype, self._offset = str(path), MappedFile(path), np.dtype(dtype), offset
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

    @property
    def _ids(self) -> Ids:
        return self._file.bytes[self._offset :].view(self.dtype)

    def read(self, start: int, stop: int) -> Ids:
        return self._ids[start:stop]

    def windows(self, starts: NDArray[np.int64], length: int) -> Ids:
        return sliding_window_view(self._ids, length)[starts]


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
