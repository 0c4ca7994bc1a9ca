"""Flat files of token ids: nanoGPT's, which have no header, and llm.c's, which have one."""

import struct
from pathlib import Path
from typing import Literal

import numpy as np

from turnout.api import Auto, TokenFile, Tokenizer, TokenStream, UserError
from turnout_plugins.sources.shards import Shards

_HEADER_BYTES = 1024
"""llm.c's header is 256 little-endian int32: a magic number, a version, the count of tokens, and zeros."""
_HEADED = {20240520: (1, "uint16"), 20240801: (7, "uint32")}
"""The version and dtype that go with each magic number: GPT-2's, and Llama 3's."""
_OTHER_FORMATS = {b"\x93NUMPY": "a .npy file", b"PK\x03\x04": "a zip archive, such as torch.save writes"}


class Bin(Shards):
    """Little-endian ids, memory-mapped."""

    suffix = ".bin"

    dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | Auto = "auto"
    """Of the ids. `auto` is what the header says, and uint16 where there is none."""

    def open_file(self, path: Path, tokenizer: Tokenizer | None) -> TokenStream:
        with path.open("rb") as file:
            head = file.read(2**16)
        magic, version, count = struct.unpack_from("<iiI", head.ljust(12, b"\0"))
        if magic not in _HEADED:
            dtype = _unmarked_dtype(path, head, tokenizer) if self.dtype == "auto" else self.dtype
            return TokenFile(path, np.dtype(dtype).newbyteorder("<"))
        known_version, dtype = _HEADED[magic]
        if version != known_version:
            raise UserError(f"{path} has an llm.c header of version {version}, and only {known_version} is known.")
        if self.dtype not in ("auto", dtype):
            raise UserError(f"The header of {path} says {dtype}, not {self.dtype}. Leave dtype at auto.")
        return TokenFile(path, np.dtype(dtype).newbyteorder("<"), _HEADER_BYTES, count)


def _unmarked_dtype(path: Path, head: bytes, tokenizer: Tokenizer | None) -> str:
    """uint16, unless there is a sign that reading it so would cut wider ids in two."""
    for magic, description in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise UserError(f"{path} is {description}, not bare token ids. Save the ids with numpy.save, as .npy.")
    low, high = np.frombuffer(head, "<u2", len(head) // 4 * 2).reshape(-1, 2).T
    if tokenizer is not None and tokenizer.vocab_size > 2**16:
        doubt = f"the {tokenizer.vocab_size:,} ids of '{tokenizer.name}' do not fit in uint16"
    elif np.count_nonzero(low) > max(len(low) // 4, 7) and high.max() < 16 and low.max() > 16 * high.max():
        doubt = "read as uint16, every second id is zero or nearly so"
    else:
        return "uint16"
    raise UserError(f"{path} has no header, and {doubt}. Give its dtype, as in {{path: ..., dtype: uint32}}.")
