"""Tokenize documents of any length on all cores, a piece at a time, to the tokens that each would give whole."""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate, chain, islice, pairwise

import numpy as np
from numpy.typing import NDArray

from turnout.contracts.source import Ids
from turnout.contracts.tokenizer import Tokenizer
from turnout.data.documents import Fragment

PIECE_CHARACTERS = 2**15
_CONTEXT = 64
"""The fewest characters on each side of a cut that are tried together, to see that no token would cross it."""
_BATCH_CHARACTERS = 2**19 * min(os.cpu_count() or 1, 32)
_OVERHEAD = 64
"""What a piece costs beside its text, in characters, so that a batch of tiny documents is bounded too."""
_EDGE = re.compile(r"\b|(?<=\s)\S|(?<=\S)\s")
"""Where a run of word characters, of punctuation or of white space ends. It matches in reversed text too.

A run is never cut. How it is split into tokens can depend on its whole length, as with digits in groups of three.
"""
_CUTS = [re.compile(pattern) for pattern in (r"(?<=\w) (?=\w)", r"(?<=\S)\s", r"(?<=\w)\W", r"(?<=\W)\w")]
"""Where to try a cut, the safest first: between words, before white space, before punctuation, before a word."""
_TRIES = 16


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
        places = zip(pairwise(accumulate(lengths, initial=0)), skips, strict=True)
        ids = np.concatenate([ids[start + skip : stop] for (start, stop), skip in places])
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
    held: list[str] = []
    size, uncut, skip = 0, 0, 0
    for fragment, last in fragments:
        if last and not held and len(fragment) <= 2 * PIECE_CHARACTERS:
            yield fragment, 0, True
            continue
        held.append(fragment)
        # Text with no place to cut is searched again only once it has doubled, which keeps the time linear.
        if (size := size + len(fragment)) < 2 * uncut and not last:
            continue
        text, start, earliest = "".join(held), 0, PIECE_CHARACTERS
        while earliest + PIECE_CHARACTERS < len(text):
            if found := _find_cut(text, start, earliest, tokenizer):
                context, cut, repeated = found
                yield text[start:cut], skip, False
                start, skip, earliest = context, repeated, cut
            earliest += PIECE_CHARACTERS
        if last:
            yield text[start:], skip, True
            held, size, uncut, skip = [], 0, 0, 0
        else:
            held, size = [text[start:]], len(text) - start
            uncut = size if size > 3 * PIECE_CHARACTERS else 0


def _find_cut(text: str, start: int, earliest: int, tokenizer: Tokenizer) -> tuple[int, int, int] | None:
    """A place that no token crosses, as: where its context starts, the place, and the tokens between the two.

    The piece that it ends begins at `start`. The context on both sides is made of whole runs.
    """
    latest = earliest + PIECE_CHARACTERS
    patterns = (
        _CUTS
        if tokenizer.separators is None
        else [re.compile(rf"(?<=\S){re.escape(each)}") for each in tokenizer.separators]
    )
    for match in chain.from_iterable(islice(cuts.finditer(text, earliest, latest), _TRIES) for cuts in patterns):
        cut = match.start()
        if (end := _EDGE.search(text, cut + _CONTEXT)) is None or end.start() == len(text):
            continue  # That run may go on in the next fragment.
        context = _run_start(text, start, max(start, cut - _CONTEXT))
        before = tokenizer.encode(text[context:cut])
        if before and tokenizer.encode(text[context : end.start()])[: len(before)] == before:
            return context, cut, len(before)
    return None


def _run_start(text: str, start: int, place: int) -> int:
    """Where the run that holds `place` begins, or `start` if that is later."""
    reach = _CONTEXT
    while True:
        first = max(start, place - reach)
        backwards = text[first : place + 1][::-1]
        if (edge := _EDGE.search(backwards, 1)) and edge.start() < len(backwards):
            return place + 1 - edge.start()
        if first == start:
            return start
        reach *= 4
