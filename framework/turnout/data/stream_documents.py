"""A stream of tokens as documents, so that `turnout prepare` can copy it."""

from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import numpy as np

from turnout.contracts.source import DataSource, Documents, Ids, Part, TokenStream
from turnout.data.cache import content_hash, hash_of
from turnout.data.span import hash_ids
from turnout.data.streams import release_pages

_STEP_TOKENS = 2**21


def stream_documents(stream: TokenStream, source: DataSource) -> list[Documents]:
    """One for each file of a stream that `source` opened. Without stored document ends, it is all one document."""

    @cache
    def identity() -> str:
        if not stream.files:
            return hash_ids(ids for _, ids in _steps(stream, 0, stream.length))
        return hash_of([content_hash(file) for file in stream.files], source.model_dump(exclude={"path"}))

    parts = stream.parts()
    paths = stream.files if len(stream.files) == len(parts) else [[*stream.files, Path(stream.name)][0]] * len(parts)
    options = tuple(type(source).model_fields)
    return [_Tokens(path, stream, part, identity, options) for path, part in zip(paths, parts, strict=True)]


class _Tokens(Documents):
    tokenized = True

    def __init__(
        self, path: Path, stream: TokenStream, part: Part, identity: Callable[[], str], options: tuple[str, ...]
    ) -> None:
        self.path, self.options, self._stream, self._part, self._identity = path, options, stream, part, identity

    @property
    def size(self) -> int:
        """At two bytes a token, as a part need not be a whole file."""
        return 2 * (self._part.stop - self._part.start)

    def identity(self) -> object:
        return self._identity()

    def read(self, report: Callable[[int], None]) -> Iterator[tuple[Ids, bool]]:
        stream, part = self._stream, self._part
        ends = np.array([stream.length]) if stream.document_ends is None else stream.document_ends
        for start, ids in _steps(stream, part.start, part.stop):
            cuts = ends[ends.searchsorted(start, "right") : ends.searchsorted(start + len(ids), "right")] - start
            *whole, rest = np.split(ids, cuts)
            yield from ((document, True) for document in whole)
            yield rest, False
            report(2 * (start + len(ids) - part.start))


def _steps(stream: TokenStream, start: int, stop: int) -> Iterator[tuple[int, Ids]]:
    for first in range(start, stop, _STEP_TOKENS):
        yield first, stream.read(first, min(first + _STEP_TOKENS, stop))
        release_pages()
