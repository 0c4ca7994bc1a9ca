"""Megatron's data sets: ids in a .bin, and an .idx beside it.

The index has a header, then each sequence's length (int32) and byte offset (int64), and then the number of the
sequence that begins each document (int64), which ends with the count of sequences.
"""

import struct
from pathlib import Path

import numpy as np

from turnout.api import MappedFile, UserError
from turnout_plugins.sources.shards import Ends, IndexedFile

DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
"""By their codes. The missing ones are floats."""

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
"""The magic, a version, the dtype's code, and the counts of sequences and of document boundaries."""


def open_megatron(path: Path, index: Path) -> IndexedFile:
    file = MappedFile(index)
    magic, version, code, sequences, boundaries = _HEADER.unpack(bytes(file.bytes[: _HEADER.size]).ljust(_HEADER.size))
    if (magic, version) != (_MAGIC, 1) or code not in DTYPES:
        raise UserError(
            f"{index} is not the index of a Megatron data set of token ids in the mmap format. Write it again, "
            f"or, if {path.name} holds bare ids, give their dtype."
        )
    offsets_at = _HEADER.size + 4 * sequences
    boundaries_at = offsets_at + 8 * sequences
    if not sequences or file.size < boundaries_at + 8 * boundaries:
        raise UserError(f"{index} is empty or cut short. Copy or write it again.")
    dtype = np.dtype(DTYPES[code])
    (last_length,) = struct.unpack("<i", bytes(file.bytes[offsets_at - 4 : offsets_at]))
    (last_offset,) = struct.unpack("<q", bytes(file.bytes[boundaries_at - 8 : boundaries_at]))

    def read_ends() -> Ends:
        offsets = file.bytes[offsets_at:boundaries_at].view("<i8")
        firsts = file.bytes[boundaries_at : boundaries_at + 8 * boundaries].view("<i8")
        return np.asarray(offsets[firsts[(firsts > 0) & (firsts < sequences)]] // dtype.itemsize)

    return IndexedFile(path, dtype, last_offset // dtype.itemsize + last_length, index, read_ends)


def has_magic(index: Path) -> bool:
    with index.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC
