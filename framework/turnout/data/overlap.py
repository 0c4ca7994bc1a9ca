"""Find validation tokens that are also trained on, where whole files and ranges of them show it.

A file is known by its tokens and not by its name, so a copy is found under any name and in any format. One of
several remote files is known by its URL.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from turnout.contracts.source import Part, TokenStream
from turnout.data.cache import hash_of
from turnout.data.span import Span, hash_ids

_PROBE_TOKENS = 1024
_BOILERPLATE_TOKENS = 256
"""Shorter files, such as stubs and licence notices, recur in any corpus, and count only in small validation data."""


class Stretch(NamedTuple):
    """A range of one file's tokens."""

    name: str
    key: str
    """Equal for files with equal tokens."""
    start: int
    stop: int


def stretches(spans: Iterable[Span], lengths: Collection[int] | None = None) -> Iterator[Stretch]:
    """What the spans cover of each file, and of each stream as a whole. With `lengths`, of files of these alone."""
    for span in spans:
        for part in parts_of(span.stream):
            start, stop = max(span.start, part.start), min(span.stop, part.stop)
            if start < stop and (lengths is None or part.stop - part.start in lengths):
                # A look into each of many remote files would cost more than a node's share of them.
                by_name = span.stream.remote and part.stop - part.start < span.stream.length
                key = hash_of(part.name) if by_name else content_key(span.stream, part)
                yield Stretch(part.name, key, start - part.start, stop - part.start)
                if span.stream.remote and not by_name:
                    yield Stretch(part.name, hash_of(part.name), start - part.start, stop - part.start)


def parts_of(stream: TokenStream) -> Sequence[Part]:
    parts = [part for part in stream.parts() if 0 <= part.start < part.stop <= stream.length]
    return parts if len(parts) == 1 else [*parts, Part(stream.name, 0, stream.length)]


def find_overlap(train: Sequence[Span], held_out: Sequence[Span]) -> tuple[Stretch, Stretch] | None:
    """A stretch that is trained on, and one that is held out, with tokens in common.

    Files of different lengths are no copies, so most are never read.
    """
    lengths = _lengths(train) & _lengths(held_out)
    return overlap_with(stretches(train, lengths), held_out, lengths)


def overlap_with(
    trained: Iterable[Stretch], held_out: Sequence[Span], lengths: Collection[int] | None = None
) -> tuple[Stretch, Stretch] | None:
    enough = min(_BOILERPLATE_TOKENS, sum(span.labels for span in held_out) // 100)
    by_key: dict[str, list[Stretch]] = defaultdict(list)
    for stretch in stretches(held_out, lengths):
        by_key[stretch.key].append(stretch)
    for one in trained:
        for other in by_key.get(one.key, ()):
            if min(one.stop, other.stop) - max(one.start, other.start) > enough:
                return one, other
    return None


def _lengths(spans: Sequence[Span]) -> set[int]:
    return {part.stop - part.start for span in spans for part in parts_of(span.stream)}


def content_key(stream: TokenStream, part: Part) -> str:
    """The file's length, and a hash of its first, middle and last tokens."""
    length = part.stop - part.start
    size = min(length, _PROBE_TOKENS)
    starts = sorted({part.start, (part.start + part.stop - size) // 2, part.stop - size})
    return f"{length}:{hash_ids(stream.windows(np.array(starts), size))}"
