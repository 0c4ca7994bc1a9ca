"""A stretch of a stream, cut into samples: the one place where token ids are checked and documents are found."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from turnout.base.errors import UserError
from turnout.contracts.source import Ids, TokenStream

MAX_SCANNED_TOKENS = 2**27
"""Up to this many tokens of a run's data are read in full before it starts."""
_SCAN_STEP = 2**20
_PROBES, _PROBE_TOKENS = 256, 1024

Arrays = dict[str, NDArray[np.int64]]
"""The arguments of `Batch.from_windows`."""


@dataclass(frozen=True)
class Survey:
    """What reading all of a stream, or evenly spaced parts of it, showed."""

    digest: str
    largest_id: int
    complete: bool
    glanced: bool = False


def survey(stream: TokenStream, bound: int, *, complete: bool) -> Survey:
    """Hash a stream's tokens, whatever format and dtype hold them, and check them against `bound` on the way."""
    size = _SCAN_STEP if complete else _PROBE_TOKENS
    last = max(stream.length - size, 0)
    starts = range(0, stream.length, size) if complete else [last * n // _PROBES for n in range(_PROBES + 1)]
    digest, largest = hashlib.sha256(f"{stream.length} {'' if complete else stream.digest}".encode()), 0
    for start in starts:
        ids = stream.read(start, min(start + size, stream.length))
        high = check_ids(stream, ids[None], np.array([start]), bound)
        digest.update(_narrowed(ids, high))
        largest = max(largest, high)
    return Survey(digest.hexdigest(), largest, complete)


def glance(stream: TokenStream, bound: int) -> Survey:
    """As `survey`, from the first, middle and last tokens alone. It is all that a large remote stream is asked for."""
    size = min(stream.length, _PROBE_TOKENS)
    starts = np.array([0, (stream.length - size) // 2, stream.length - size])
    rows = stream.windows(starts, size)
    return Survey(
        f"{stream.length} {hash_ids(rows)}", check_ids(stream, rows, starts, bound), complete=False, glanced=True
    )


def hash_ids(pieces: Iterable[Ids]) -> str:
    """A short hash that is the same whatever dtype holds the ids."""
    digest = hashlib.sha256()
    for ids in pieces:
        digest.update(_narrowed(ids, int(ids.max())))
    return digest.hexdigest()[:16]


def _narrowed(ids: Ids, largest: int) -> memoryview:
    return np.ascontiguousarray(ids, np.min_scalar_type(largest).newbyteorder("<")).data


def check_ids(stream: TokenStream, rows: Ids, starts: NDArray[np.int64], bound: int) -> int:
    """The largest id in rows that were read from these offsets, if all are in the vocabulary."""
    if (high := int(rows.max())) < bound and (rows.dtype.kind == "u" or rows.min() >= 0):
        return high
    row, column = np.argwhere((rows < 0) | (rows >= bound))[0]
    raise UserError(
        f"{stream.locate(int(starts[row] + column))}: the id {rows[row, column]} is outside the vocabulary of "
        f"{bound:,}. Check the file's dtype, and that data.tokenizer and model.vocab_size are those it was made for."
    )


class Markers(NamedTuple):
    """The ids that begin and end a document, where there are such."""

    start: int | None
    end: int | None

    def begins(self, tokens: Ids) -> NDArray[np.bool_]:
        """(rows, length - 1): whether a document begins at each token after the first."""
        begins = np.zeros(tokens[:, 1:].shape, np.bool_)
        if self.start is not None:
            begins |= tokens[:, 1:] == self.start
        if self.end is not None:
            begins |= tokens[:, :-1] == self.end
        return begins


@dataclass(frozen=True)
class Span:
    """The tokens of a stream from `start` up to `stop`. Sample `i` begins `i * seq_len` tokens in."""

    stream: TokenStream
    start: int
    stop: int
    seq_len: int
    bound: int
    """Every id must be below this."""
    markers: Markers | None
    """None where attention does not stop at documents."""
    packed: ClassVar[bool] = False

    @property
    def labels(self) -> int:
        """Every token but the first can be predicted."""
        return self.stop - self.start - 1

    @property
    def samples(self) -> int:
        return self.labels // self.seq_len

    @property
    def windows(self) -> int:
        """The samples, and a shorter one for any labels after them."""
        return -(-self.labels // self.seq_len)

    @property
    def labeling(self) -> tuple[str, ...]:
        """What decides the labels beside the tokens, for fingerprints."""
        return ()

    def tail(self, fraction: float) -> int:
        """Where the last `fraction` of it starts."""
        return self.stop - round((self.stop - self.start) * fraction)

    def notes(self) -> list[str]:
        """For the run's header."""
        return []

    def fill(self, arrays: Arrays, rows: NDArray[np.int64], samples: NDArray[np.int64]) -> None:
        """Write some samples into these rows, which hold padding."""
        whole = samples < self.samples
        for some, labels in ((whole, self.seq_len), (~whole, self.labels % self.seq_len)):
            if some.any():
                arrays["windows"][rows[some], : labels + 1] = self._windows(samples[some], labels + 1)
        if self.markers is not None:
            arrays["starts"][rows] = self._document_starts(self.markers, samples, arrays["windows"][rows, :-1])

    def _windows(self, samples: NDArray[np.int64], length: int) -> Ids:
        """(len(samples), length): the first tokens of these samples."""
        offsets = self.start + samples * self.seq_len
        rows = self.stream.windows(offsets, length)
        check_ids(self.stream, rows, offsets, self.bound)
        return rows

    def _document_starts(self, markers: Markers, samples: NDArray[np.int64], tokens: Ids) -> NDArray[np.int64]:
        """(len(samples), seq_len): where in its sample each of these tokens' documents starts, or 0 if before it."""
        starts = np.zeros(tokens.shape, np.int64)
        rows, columns = np.nonzero(markers.begins(tokens))
        starts[rows, columns + 1] = columns + 1
        if (ends := self.stream.document_ends) is not None:
            offsets = self.start + samples * self.seq_len
            first, stop = ends.searchsorted(offsets, "right"), ends.searchsorted(offsets + self.seq_len)
            for row in np.flatnonzero(stop > first):
                columns = ends[first[row] : stop[row]] - offsets[row]
                if columns.min() < 0 or columns.max() >= self.seq_len:
                    raise UserError(f"The document ends of {self.stream.name} are damaged. Prepare it again.")
                starts[row, columns] = columns
        return np.maximum.accumulate(starts, axis=1)
