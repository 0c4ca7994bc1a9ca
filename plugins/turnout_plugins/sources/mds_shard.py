"""One column of one MDS shard, as tokens.

A shard is a uint32 count of rows, the uint32 offset of each row and of the file's end, some JSON, and the rows.
A row is the uint32 size of each of its variable-sized cells, and then its cells. Only offsets are followed,
so no other column is ever decoded.
"""

import hashlib
import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from turnout.api import Ids, MappedFile, TokenStream, UserError, cached_file, current_pieces, signature

Bytes = NDArray[np.uint8]
Sizes = NDArray[np.int64]

_DESCRIPTION_BYTES = 128
_ENCODING = re.compile(r"bytes|ndarray(?::(?P<dtype>u?int(?:8|16|32|64))(?P<shape>:[\d,]+)?)?")
_DTYPE_CODES = {bits + signed: f"<{'ui'[signed]}{bits // 8}" for bits in (8, 16, 32, 64) for signed in (0, 1)}
"""The byte with which an `ndarray` cell gives its dtype, where the column does not."""


@dataclass(frozen=True)
class Column:
    """Where in a row the tokens are, and how they are stored."""

    index: int
    sizes: tuple[int | None, ...]
    """Of every column's cells, or None where they vary."""
    dtype: str | None
    """None if each cell gives its own."""
    shaped: bool
    """Whether each cell gives its shape."""

    @classmethod
    def of(cls, index: int, sizes: Sequence[int | None], encoding: str, bytes_dtype: str) -> "Column | None":
        """None for an encoding that holds neither integers nor text, which is read as its bytes."""
        if encoding == "str":
            return cls(index, tuple(sizes), "uint8", shaped=False)
        if (match := _ENCODING.fullmatch(encoding)) is None:
            return None
        if encoding == "bytes":
            return cls(index, tuple(sizes), bytes_dtype, shaped=False)
        return cls(index, tuple(sizes), match["dtype"], shaped=match["shape"] is None)

    @property
    def scattered(self) -> bool:
        """Whether finding the cells takes a look into every row, and so at every page of the shard."""
        return self.dtype is None or sum(not size for size in self.sizes) > 1


@dataclass(frozen=True)
class Cells:
    """Where each row's tokens are in a shard."""

    offsets: Sizes
    """The byte at which they start."""
    bounds: Sizes
    """The number of tokens before each row, and after the last."""
    dtype: np.dtype[Any]

    def read(self, fetch: Callable[[int, int], Bytes], start: int, stop: int) -> Ids:
        """`fetch` gives a range of the shard's bytes, and is called once."""
        first, last = self.bounds.searchsorted((start, stop - 1), "right") - 1
        offsets, bounds = self.offsets[first : last + 1].tolist(), self.bounds[first : last + 2].tolist()
        width = self.dtype.itemsize
        cells = [
            (offset + max(start - low, 0) * width, offset + (min(stop, high) - low) * width)
            for offset, low, high in zip(offsets, bounds, bounds[1:], strict=False)
        ]
        data = fetch(origin := cells[0][0], cells[-1][1])
        return np.concatenate([data[low - origin : high - origin] for low, high in cells]).view(self.dtype)

    def uniform(self, size: int) -> "Uniform | None":
        """How a shard of `size` bytes is laid out, if it has several rows and they are all alike."""
        strides, tokens = np.unique(np.diff(self.offsets)), np.unique(np.diff(self.bounds))
        if len(strides) != 1 or len(tokens) != 1:
            return None
        row = 4 + int(strides[0])
        return Uniform(size - row * len(self.offsets), row, int(tokens[0]))


class Uniform(NamedTuple):
    """A layout from which index.json tells the tokens of a shard that has not been read."""

    fixed_bytes: int
    row_bytes: int
    """With its offset."""
    row_tokens: int

    def tokens(self, rows: int, size: int) -> int | None:
        """None if a shard of so many rows and bytes has another layout."""
        return rows * self.row_tokens if size == self.fixed_bytes + rows * self.row_bytes else None


class PlainShard(TokenStream):
    """An uncompressed shard, read where it lies."""

    def __init__(self, path: Path, rows: int, column: Column) -> None:
        self.name, self.file, self.rows, self.column = str(path), MappedFile(path), rows, column
        self.files = [path]
        self.length, self.uniform = int((cells := _cells_of(self)).bounds[-1]), cells.uniform(self.file.size)

    def read(self, start: int, stop: int) -> Ids:
        return _cells_of(self).read(self.file.sample, start, stop)


class PackedShard(TokenStream):
    """A compressed shard. Its tokens are unpacked into the bounded cache when they are read, in the narrowest dtype."""

    def __init__(self, path: Path, rows: int, column: Column, content: Callable[[], Bytes]) -> None:
        self.name, self.files, self._pieces = str(path), [path], current_pieces()
        self._rows, self._column, self._content, self._version = rows, column, content, signature(path)
        self._key = hashlib.sha256(ascii([str(path.resolve()), self._version, rows, column]).encode()).hexdigest()
        # This outlives the tokens in the cache, so that no launch has to unpack a shard only to count them.
        described = cached_file(path, self._key, lambda out: out.write(self._bytes(0, _DESCRIPTION_BYTES)))
        self.length, dtype, uniform = json.loads(described.read_bytes())
        self._dtype, self.uniform = np.dtype(dtype), uniform and Uniform(*uniform)

    def read(self, start: int, stop: int) -> Ids:
        first, last = (_DESCRIPTION_BYTES + offset * self._dtype.itemsize for offset in (start, stop))
        return np.frombuffer(self._bytes(first, last), self._dtype)

    def _bytes(self, start: int, stop: int) -> bytes:
        return self._pieces.read(self._key, start, stop, self._unpack)

    def _unpack(self) -> bytes:
        data = self._content()
        if signature(self.files[0]) != self._version:
            raise UserError(f"{self.name} changed while it was being read. Restore it, or start a new run.")
        cells = find_cells(self.name, data, self._rows, self._column)
        ids = (
            cells.read(lambda start, stop: data[start:stop], 0, int(cells.bounds[-1])) if cells.bounds[-1] else data[:0]
        )
        ids = ids if ids.min(initial=0) < 0 else ids.astype(np.min_scalar_type(ids.max(initial=0)))
        description = json.dumps([len(ids), ids.dtype.str, cells.uniform(len(data))]).encode()
        return description.ljust(_DESCRIPTION_BYTES) + ids.tobytes()


@lru_cache(maxsize=1024)
def _cells_of(shard: PlainShard) -> Cells:
    def find() -> Cells:
        return find_cells(shard.name, shard.file.bytes, shard.rows, shard.column)

    def write(out: IO[bytes]) -> None:
        cells = find()
        np.savez(out, offsets=cells.offsets, bounds=cells.bounds, example=np.empty(0, cells.dtype))

    if not shard.column.scattered:
        return find()
    # One process reads through the shard, once, and all others take its findings from the cache.
    with np.load(cached_file(shard.file.path, f"cells {shard.column} {shard.rows}", write)) as found:
        return Cells(found["offsets"], found["bounds"], found["example"].dtype)


def damaged(name: object, reason: object) -> UserError:
    return UserError(f"The MDS shard {name} is cut short or damaged: {reason}. Copy or write it again.")


def find_cells(name: str, data: Bytes, count: int, column: Column) -> Cells:
    """Locate the tokens of a shard that should have `count` rows. Usually this reads little but the offsets."""
    if len(data) < 4 * (count + 2) or data[:4].view("<u4")[0] != count:
        raise damaged(name, f"it does not have the {count:,} rows that index.json lists")
    edges = data[4 : 4 * (count + 2)].view("<u4").astype(np.int64)
    if edges[0] < 4 * (count + 2) or edges[-1] != len(data):
        raise damaged(name, "its offsets do not fit its size")
    offsets, sizes = _locate(name, data, edges, column)
    dtype = column.dtype
    if dtype is None:
        codes = np.unique(data[offsets]) if sizes.all() else data[:0]
        if len(codes) != 1 or (dtype := _DTYPE_CODES.get(int(codes[0]))) is None:
            raise UserError(f"The arrays in {name} do not all have one integer dtype. Write them again so.")
        offsets, sizes = offsets + 1, sizes - 1
    stored = np.dtype(dtype).newbyteorder("<")
    if column.shaped:
        # Cells of one size have headers of one size, so one of each is enough to read.
        _, examples, kinds = np.unique(sizes, return_index=True, return_inverse=True)
        cells = (data[offsets[row] : offsets[row] + sizes[row]] for row in examples)
        headers = np.array([_shape_bytes(name, cell, stored.itemsize) for cell in cells])[kinds]
        offsets, sizes = offsets + headers, sizes - headers
    if (sizes % stored.itemsize).any():
        raise UserError(f"The rows of {name} are not whole numbers of {stored.name} ids. Set `dtype` beside its path.")
    return Cells(offsets, np.concatenate([[0], np.cumsum(sizes // stored.itemsize)]), stored)


def _locate(name: str, data: Bytes, edges: Sizes, column: Column) -> tuple[Sizes, Sizes]:
    """The offset and size of each row's cell in the column."""
    varying = [index for index, size in enumerate(column.sizes) if not size]
    starts = edges[:-1] + 4 * len(varying)
    spare = edges[1:] - starts - sum(size or 0 for size in column.sizes)
    if (spare < 0).any():
        raise damaged(name, "a row is too short for its columns")
    stated: dict[int, Sizes] = {}
    # With one varying column, its sizes follow from the offsets, and the first row stands for all as a check.
    checked = len(starts) if len(varying) > 1 else 1
    for place, index in enumerate(varying):
        stated[index] = data[edges[:checked, None] + 4 * place + np.arange(4)].view("<u4")[:, 0].astype(np.int64)
    if np.any(sum(stated.values()) != (spare[:checked] if varying else spare)):
        raise damaged(name, "the sizes of a row's cells do not add up")
    if len(varying) == 1:
        stated[varying[0]] = spare
    sizes = [size or stated[index] for index, size in enumerate(column.sizes[: column.index + 1])]
    return starts + sum(sizes[:-1]), np.broadcast_to(sizes[-1], starts.shape)


def _shape_bytes(name: str, cell: Bytes, width: int) -> int:
    """The size of a cell's shape: one byte for the number of axes and the width of each length, then the lengths."""
    axes, power = divmod(int(cell[0]), 4) if len(cell) else (0, 0)
    size = 1 + (axes << power)
    if size > len(cell) or math.prod(cell[1:size].view(f"<u{2**power}").tolist()) * width != len(cell) - size:
        raise damaged(name, "an array's shape does not fit its size")
    return size
