"""datatrove's token files: ids in a .ds, the uint64 offset after each document in a .ds.index, and a .ds.metadata."""

import re
from pathlib import Path

import numpy as np

from turnout.api import MappedFile, TokenFile, UserError
from turnout_plugins.sources.shards import IndexedFile

_METADATA = re.compile(rb".*?(?:\|(?P<width>[24]))?\r?\n(?P<tokens>\d+)")
"""The tokenizer's name, the bytes of an id (2 in the versions that do not say), and the count of tokens."""


def open_datatrove(path: Path) -> TokenFile | None:
    """None if neither of the files that give the width of the ids is there."""
    index, metadata = path.with_name(f"{path.name}.index"), path.with_name(f"{path.name}.metadata")
    stated = _METADATA.match(metadata.read_bytes()) if metadata.is_file() else None
    width = int(stated["width"] or 2) if stated else None
    if not index.is_file():
        return TokenFile(path, f"<u{width}", length=int(stated["tokens"])) if stated else None
    file = MappedFile(index)
    if file.size % 8 or (length := int(file.bytes[-8:].view("<i8")[0])) <= 0:
        raise UserError(f"{index} is cut short or damaged. Copy or write it again.")
    width = width or (4 if path.stat().st_size == 4 * length else 2)
    return IndexedFile(path, np.dtype(f"<u{width}"), length, index, lambda: file.bytes[:].view("<i8"))
