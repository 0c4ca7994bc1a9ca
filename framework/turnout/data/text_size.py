"""How much text some tokens stand for."""

from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from turnout.base.errors import UserError
from turnout.contracts.source import Ids, TokenStream
from turnout.contracts.tokenizer import Tokenizer
from turnout.data.corpus import Data
from turnout.data.span import Span

_COUNTED_AT_ONCE = 2**22


def validation_bytes(data: Data) -> int | None:
    """The length in UTF-8 of the text whose tokens have a loss, if they are plain text and have a tokenizer."""
    if data.tokenizer is None or data.packed:
        return None
    counter = ByteCounter(data.tokenizer, data.vocab_size)
    return sum(map(counter.predicted, data.validation))


class ByteCounter:
    """Counts the bytes of each token, less what the text did not hold.

    That is the start and end tokens around documents, and the space that some tokenizers put before a text.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._sizes = np.pad(tokenizer.token_bytes(), (0, max(0, vocab_size - tokenizer.vocab_size)))
        ids = tokenizer.vocabulary()
        self._added = [ids[token] for token in tokenizer.added_tokens if token in ids]
        self._markers = [token for token in (*tokenizer.start, tokenizer.end_of_document) if token is not None]
        self._spaced_first = self._adds_space("")
        self._spaced_after_added = bool(self._added) and self._adds_space(max(tokenizer.added_tokens))

    def _adds_space(self, before: str) -> bool:
        """Whether the tokens of a word that follows this text stand for one byte more than the word has."""
        with suppress(UserError):  # The vocabulary cannot spell the word.
            ids = self._tokenizer.encode(before + "a")[len(self._tokenizer.encode(before)) :]
            return bool(self._sizes[ids].sum() == len(" a"))
        return False

    def predicted(self, span: Span) -> int:
        """The bytes of all but the first token of a span."""
        stream = span.stream
        if stream.text_bytes is not None and (span.start, span.stop) == (0, stream.length):
            # Only this is exact where a tokenizer normalizes the text, or does not know a character.
            (first,) = stream.read(0, 1)
            spaced = self._spaced_first and first not in self._added
            return stream.text_bytes - (0 if self._tokenizer.start else int(self._sizes[first]) - spaced)
        starts = range(span.start + 1, span.stop, _COUNTED_AT_ONCE)
        return sum(self.count(stream, start, min(start + _COUNTED_AT_ONCE, span.stop)) for start in starts)

    def count(self, stream: TokenStream, start: int, stop: int) -> int:
        """The bytes of a stream's tokens from `start`, which is at least 1, up to `stop`."""
        ids = stream.read(start - 1, stop)
        marker, opens = self._boundaries(stream, start - 1, ids)
        added = np.isin(ids, self._added)
        spaced = (opens[1:] & self._spaced_first) | (added[:-1] & ~opens[1:] & self._spaced_after_added)
        return int(self._sizes[ids[1:]][~marker[1:]].sum() - (spaced & ~added[1:] & ~marker[1:]).sum())

    def _boundaries(self, stream: TokenStream, first: int, ids: Ids) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """For each of the tokens from `first`: whether it marks a boundary, and whether it opens a document's text."""
        marker = np.isin(ids, self._markers)
        if (ends := stream.document_ends) is None:
            return marker, np.roll(marker, 1)
        # Where the boundaries are recorded, a marker anywhere else was written out in the text.
        lead = len(self._tokenizer.start)
        near = ends[np.searchsorted(ends, first - lead) : np.searchsorted(ends, first + len(ids), "right")]
        begins = np.append(near, 0) - first

        def at(offsets: NDArray[np.int64]) -> NDArray[np.bool_]:
            return np.isin(np.arange(len(ids)), offsets)

        return marker & at(np.add.outer(begins, np.arange(-1, lead))), at(begins + lead)
