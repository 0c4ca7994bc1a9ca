"""Files of bare ids, which say nothing about themselves. The signs that one is something else are checked here."""

import re
import struct
from pathlib import Path

import numpy as np

from turnout.api import Guess, MappedFile, TokenFile, Tokenizer, UserError, guess_by_signature

_SAMPLE_BYTES = 2**14
_TEXT = re.compile(r"[^\x00-\x08\x0e-\x1f\ufffd]{48,}\ufffd?")
_AS_TEXT = Guess("text", "Read it with {path: ..., source: text}, or give `dtype: uint8` if each byte is an id.")
_LITDATA = Guess("a LitData chunk", "Read it with LitData, and save its ids with numpy.save, as .npy.")
_MDS = Guess("an MDS shard", "Name its folder, which has the index.json.")
_LLMC = Guess("an llm.c model or evaluation file", "Leave it out.")


def open_headerless(path: Path, dtype: str, tokenizer: Tokenizer | None) -> TokenFile:
    """With `auto`, the ids are uint16, unless there is a sign that reading them so would cut wider ids in two."""
    with path.open("rb") as file:
        head = file.read(_SAMPLE_BYTES)
    if dtype != "uint8" and (guess := _other_format(head)):
        raise guess.refusal(path, "bare token ids")
    if dtype == "auto":
        if tokenizer is not None and tokenizer.vocab_size > 2**16:
            raise _ambiguous(path, f"the {tokenizer.vocab_size:,} ids of '{tokenizer.name}' do not fit in uint16")
        if _looks_wider(path):
            raise _ambiguous(path, "read as uint16, every second id is zero or nearly so")
    return TokenFile(path, np.dtype("uint16" if dtype == "auto" else dtype).newbyteorder("<"))


def _ambiguous(path: Path, doubt: str) -> UserError:
    return UserError(f"{path} has no header, and {doubt}. Give its dtype, as in {{path: ..., dtype: uint32}}.")


def _other_format(head: bytes) -> Guess | None:
    if guess := guess_by_signature(head):
        return guess
    count, first, second = struct.unpack_from("<3I", head.ljust(12, b"\0"))
    # Both begin with a count of rows and the offset of each. MDS puts its description before the first row.
    if head.startswith(b'{"', 4 * (count + 2)) and first > 4 * (count + 2):
        return _MDS
    if count and first == 4 * (count + 2) and second > first + 4:
        return _LITDATA
    if 20240000 < count < 20300000 and first < 16 and head[512:1024] == bytes(512):
        return _LLMC
    return _AS_TEXT if _TEXT.fullmatch(head.decode(errors="replace")) else None


def _looks_wider(path: Path) -> bool:
    """Whether, at the file's start, middle and end, one half of every four bytes is far smaller than the other."""
    size = path.stat().st_size
    offsets = {0, size // 8 * 4, max(size - _SAMPLE_BYTES, 0) // 4 * 4}
    content = MappedFile(path).bytes
    words = np.concatenate([content[at : at + min(_SAMPLE_BYTES, size - at) // 4 * 4] for at in offsets]).view("<i4")
    # Padding is 0 or a small negative number, and says nothing.
    halves = words[(words > 0) | (words < -100)].view("<u2").reshape(-1, 2)
    if size % 4 or len(halves) < 8:
        return False
    low, high = (int(largest) for largest in halves.max(axis=0))
    return (high < 16 and low > 16 * high) or low == 0
