"""Flat files of token ids: with a header, with an index beside them, or bare."""

import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from turnout.api import Claim, TokenFile, Tokenizer, TokenStream, UserError
from turnout_plugins.sources import megatron
from turnout_plugins.sources.datatrove import open_datatrove
from turnout_plugins.sources.headerless import open_headerless
from turnout_plugins.sources.shards import Shards

_LLMC_HEADER_BYTES = 1024
"""llm.c's header is 256 little-endian int32: a magic number, a version, the count of tokens, and zeros."""
_LLMC = {20240520: (1, "<u2"), 20240801: (7, "<u4")}
"""The version and dtype that go with each magic number: GPT-2's, and Llama 3's."""
_LIT_HEADER = struct.Struct("<7sQBQ")
"""lit-gpt's: a magic, a version, the dtype's code as Megatron has it, and the count of tokens."""


class Bin(Shards):
    """Little-endian ids, memory-mapped. Without a header, an index or a `dtype`, they are uint16."""

    suffixes = (".bin", ".ds")

    @classmethod
    def claim(cls, files: Sequence[Path]) -> Claim:
        return super().claim(files) or Claim.IF_ASKED

    def open_file(self, path: Path, tokenizer: Tokenizer | None) -> TokenStream:
        if (described := self._indexed(path) or _headed(path)) is None:
            return open_headerless(path, self.dtype, tokenizer)
        self.agree(path, described.dtype)
        return described

    def _indexed(self, path: Path) -> TokenFile | None:
        index = path.with_suffix(".idx")
        # Another tool's index leaves the width unknown, unless the user gives it.
        if index != path and index.is_file() and (self.dtype == "auto" or megatron.has_magic(index)):
            return megatron.open_megatron(path, index)
        return open_datatrove(path) if path.suffix == ".ds" else None


def _headed(path: Path) -> TokenFile | None:
    with path.open("rb") as file:
        head = file.read(_LIT_HEADER.size).ljust(_LIT_HEADER.size, b"\0")
    magic, version, count = struct.unpack_from("<iiI", head)
    if magic in _LLMC:
        known_version, dtype = _LLMC[magic]
        if version != known_version:
            raise UserError(f"{path} has an llm.c header of version {version}, and only {known_version} is known.")
        return TokenFile(path, dtype, _LLMC_HEADER_BYTES, count)
    magic, version, code, count = _LIT_HEADER.unpack(head)
    if magic != b"LITPKDS":
        return None
    if version != 1 or code not in megatron.DTYPES:
        raise UserError(f"{path} is a lit-gpt chunk that is not of version 1, or not of integers. Write it again.")
    return TokenFile(path, np.dtype(megatron.DTYPES[code]), _LIT_HEADER.size, count)
