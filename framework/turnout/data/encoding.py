"""Tokenize documents of any length on all cores, in bounded memory, to the tokens that each would give whole."""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import NamedTuple

from turnout.contracts.source import Ids
from turnout.data.documents import Fragment
from turnout.data.tokenizer import Tokenizer

PIECE_CHARACTERS = 2**13
_CONTEXT = 48
"""Characters on each side of a cut that are tried together, to see that no token would cross it."""
_BATCH_CHARACTERS = 2**18 * min(os.cpu_count() or 1, 64)
_OVERHEAD = 64
"""What a piece costs beside its text, in characters, so that a batch of tiny documents is bounded too."""
_CUTS = [re.compile(pattern) for pattern in (r"(?<=\w) (?=\w)", r"(?<=\S)\s", r"(?<=\w)\W", r"(?s:.)")]
"""Where to try a cut, the safest first: between words, before white space, before punctuation, anywhere."""


class _Piece(NamedTuple):
    text: str
    skip: int
    """The leading tokens that repeat the end of the last piece. With them, this does not encode as a new text."""
    last: bool


def encode_documents(fragments: Iterable[Fragment], tokenizer: Tokenizer) -> Iterator[tuple[Ids, bool]]:
    """Runs of tokens, each with whether a document ends there."""
    if tokenizer.context_free:
        pieces: Iterable[_Piece] = (_Piece(text, 0, last) for text, last in fragments)
    else:
        pieces = _pieces(fragments, tokenizer)
    # With two batches under way, the cores have work while Python reads and writes.
    with ThreadPoolExecutor(2) as workers:
        running: deque[Iterator[tuple[Ids, bool]]] = deque()
        for batch in _batches(pieces):
            running.append(_results(batch, workers.submit(tokenizer.encode_batch, [piece.text for piece in batch])))
            if len(running) > 2:
                yield from running.popleft()
        yield from chain.from_iterable(running)


def _results(batch: list[_Piece], running: Future[Iterator[Ids]]) -> Iterator[tuple[Ids, bool]]:
    for piece, ids in zip(batch, running.result(), strict=True):
        yield ids[piece.skip :], piece.last


def _batches(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        if (size := size + len(piece.text) + _OVERHEAD) >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _pieces(fragments: Iterable[Fragment], tokenizer: Tokenizer) -> Iterator[_Piece]:
    text, skip = "", 0
    for fragment, last in fragments:
        text, start = text + fragment, 0
        while len(text) - start > 2 * PIECE_CHARACTERS:
            cut, repeated = _find_cut(text, start + PIECE_CHARACTERS, tokenizer)
            yield _Piece(text[start:cut], skip, False)
            start, skip = cut - (_CONTEXT if repeated else 0), repeated
        text = text[start:]
        if last:
            yield _Piece(text, skip, True)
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
