"""One column of one MDS shard, as tokens.

A shard is a uint32 count of rows, the uint32 offset of each row and of the file's end, some JSON, and the rows.
A row is the uint32 size of each of its variable-sized cells, and then its cells. Only offsets are followed,
so no other column is ever decoded.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from turnout.api import Ids, MappedFile, TokenStream, UserError

Bytes = NDArray[np.uint8]
Sizes = NDArray[np.int64]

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
        """None for an encoding that does not hold integers."""
        if (match := _ENCODING.fullmatch(encoding)) is None:
            return None
        if encoding == "bytes":
            return cls(index, tuple(sizes), bytes_dtype, shaped=False)
        return cls(index, tuple(sizes), match["dtype"], shaped=match["shape"] is None)


@dataclass(frozen=True)
class Rows:
    """Where each row's tokens are in a shard."""

    offsets: Sizes
    """The byte at which they start."""
    bounds: Sizes
    """The number of tokens before each row, and after the last."""
    dtype: np.dtype[Any]

    def read(self, data: Bytes, start: int, stop: int) -> Ids:
        first, last = self.bounds.searchsorted((start, stop - 1), "right") - 1
        offsets, bounds = self.offsets[first : last + 1].tolist(), self.bounds[first : last + 2].tolist()
        width = self.dtype.itemsize
        cells = [
            data[offset + max(start - low, 0) * width : offset + (min(stop, high) - low) * width]
            for offset, low, high in zip(offsets, bounds, bounds[1:], strict=False)
        ]
        return np.concatenate(cells).view(self.dtype)


class PlainShard(TokenStream):
    """An uncompressed shard, read where it lies."""

    def __init__(self, path: Path, rows: int, column: Column) -> None:
        self.name, self.file, self.rows, self.column = str(path), MappedFile(path), rows, column
        self.length = int(_rows_of(self).bounds[-1])

    def read(self, start: int, stop: int) -> Ids:
        return _rows_of(self).read(self.file.bytes, start, stop)


@lru_cache(maxsize=1024)
def _rows_of(shard: PlainShard) -> Rows:
    return find_rows(shard.name, shard.file.bytes, shard.rows, shard.column)


def damaged(name: object, reason: object) -> UserError:
    return UserError(f"The MDS shard {name} is cut short or damaged: {reason}. Copy or write it again.")


def find_rows(name: str, data: Bytes, count: int, column: Column) -> Rows:
    """Locate the tokens of a shard that should have `count` rows. Usually this reads little but the offsets."""
    if len(data) < 4 * (count + 2) or data[:4].view("<u4")[0] != count:
        raise damaged(name, f"it does not have the {count:,} rows that index.json lists")
    edges = data[4 : 4 * (count + 2)].view("<u4").astype(np.int64)
    if edges[0] < 4 * (count + 2) or edges[-1] != len(data):
        raise damaged(name, "its offsets do not fit its size")
    offsets, sizes = _cells(name, data, edges, column)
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
    return Rows(offsets, np.concatenate([[0], np.cumsum(sizes // stored.itemsize)]), stored)


def _cells(name: str, data: Bytes, edges: Sizes, column: Column) -> tuple[Sizes, Sizes]:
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
