"""Tokenize documents of any length on all cores, in bounded memory, to the tokens that each would give whole."""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice

import numpy as np
from numpy.typing import NDArray

from turnout.contracts.source import Ids
from turnout.contracts.tokenizer import Tokenizer
from turnout.data.documents import Fragment

PIECE_CHARACTERS = 2**13
_CONTEXT = 48
"""Characters on each side of a cut that are tried together, to see that no token would cross it."""
_BATCH_CHARACTERS = 2**18 * min(os.cpu_count() or 1, 64)
_OVERHEAD = 64
"""What a piece costs beside its text, in characters, so that a batch of tiny documents is bounded too."""
_CUTS = [re.compile(pattern) for pattern in (r"(?<=\w) (?=\w)", r"(?<=\S)\s", r"(?<=\w)\W", r"(?s:.)")]
"""Where to try a cut, the safest first: between words, before white space, before punctuation, anywhere."""


_Piece = tuple[str, int, bool]
"""Some text, how many of its leading tokens repeat the end of the last piece, and whether a document ends with it.

With those tokens before it, the rest does not encode as the start of a new text.
"""
Run = tuple[Ids, NDArray[np.int64]]
"""Some tokens, and the offsets among them at which documents end."""


def encode_documents(fragments: Iterable[Fragment], tokenizer: Tokenizer) -> Iterator[Run]:
    """The documents' tokens, a batch at a time. A document may go on in the next run."""
    pieces = ((text, 0, last) for text, last in fragments) if tokenizer.context_free else _pieces(fragments, tokenizer)
    # With two batches under way, the cores have work while Python reads and writes.
    with ThreadPoolExecutor(2) as workers:
        running: deque[Future[Run]] = deque()
        for batch in _batches(pieces):
            running.append(workers.submit(_encode, batch, tokenizer))
            if len(running) > 2:
                yield running.popleft().result()
        yield from map(Future.result, running)


def _encode(batch: list[_Piece], tokenizer: Tokenizer) -> Run:
    texts, skips, lasts = zip(*batch, strict=True)
    ids, lengths = tokenizer.encode_batch(texts)
    if any(skips):
        parts = np.split(ids, np.cumsum(lengths)[:-1])
        ids = np.concatenate([part[skip:] for part, skip in zip(parts, skips, strict=True)])
    return ids, np.subtract(lengths, skips).cumsum()[np.array(lasts)]


def _batches(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        if (size := size + len(piece[0]) + _OVERHEAD) >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _pieces(fragments: Iterable[Fragment], tokenizer: Tokenizer) -> Iterator[_Piece]:
    text, skip = "", 0
    for fragment, last in fragments:
        text, start = text + fragment, 0
        while len(text) - start > 2 * PIECE_CHARACTERS:
            cut, repeated = _find_cut(text, start + PIECE_CHARACTERS, tokenizer)
            yield text[start:cut], skip, False
            start, skip = cut - (_CONTEXT if repeated else 0), repeated
        text = text[start:]
        if last:
            yield text, skip, True
            text, skip = "", 0


def _find_cut(text: str, earliest: int, tokenizer: Tokenizer) -> tuple[int, int]:
    """A place that no token crosses, and how many tokens the context before it gives."""
    latest = earliest + PIECE_CHARACTERS - _CONTEXT
    for match in chain.from_iterable(islice(cuts.finditer(text, earliest, latest), _CONTEXT) for cuts in _CUTS):
        cut = match.start()
        before = tokenizer.encode(text[cut - _CONTEXT : cut])
        if before and tokenizer.encode(text[cut - _CONTEXT : cut + _CONTEXT])[: len(before)] == before:
            return cut, len(before)
    return earliest, 0
