"""Whole conversations, packed into rows of `seq_len` in which none sees another."""

from bisect import bisect_left, insort
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from turnout.contracts.source import Ids
from turnout.data.span import Arrays, Span, check_ids, hash_ids

_Offsets = NDArray[np.int64]

_PACKED_TOGETHER = 2**14
"""A row takes its conversations from a stretch of about this many, which keeps its reads close together."""


def best_fit(lengths: _Offsets, size: int) -> _Offsets:
    """The row of each item. The longest go first, each into the fullest row that has room for it."""
    rows, count = [0] * len(lengths), 0
    rooms: list[int] = []
    rows_with: dict[int, list[int]] = {}
    order = np.argsort(-lengths, kind="stable")
    for item, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        if (place := bisect_left(rooms, length)) == len(rooms):
            room, rows[item], count = size, count, count + 1
        else:
            room = rooms[place]
            rows[item] = rows_with[room].pop()
            if not rows_with[room]:
                del rows_with[room], rooms[place]
        if (left := room - length) not in rows_with:
            insort(rooms, left)
        rows_with.setdefault(left, []).append(rows[item])
    return np.array(rows, np.int64)


class Packing(NamedTuple):
    starts: _Offsets
    """Of each piece in the stream, row by row. A piece is a conversation, or a part of a document of plain text."""
    lengths: _Offsets
    bounds: _Offsets
    """Where each row's pieces begin among them, and where the last row's end."""
    labels: int
    conversations: int
    cut: int
    """The conversations that are longer than a row."""
    unlabeled: int
    """Those that are left out, since no token of theirs would be trained on."""


@dataclass(frozen=True)
class PackedSpan(Span):
    """The documents of a stream from `start` up to `stop`, which are ends of documents. A sample is a packed row."""

    packed = True
    labels_all: bool = False
    """Whether every token has a loss, and not only those between the stream's `label_edges`."""

    @property
    def labels(self) -> int:
        return self.packing.labels

    @property
    def samples(self) -> int:
        return len(self.packing.bounds) - 1

    @property
    def windows(self) -> int:
        return self.samples

    @property
    def labeling(self) -> tuple[str, ...]:
        return hash_ids([self._documents]), "all" if self.labels_all else hash_ids([np.append(0, self._edges)])

    def tail(self, fraction: float) -> int:
        if not fraction:
            return self.stop
        bounds = self._documents
        return int(bounds[-1 - max(1, round((len(bounds) - 1) * fraction))])

    @cached_property
    def packing(self) -> Packing:
        bounds, size = self._documents, self.seq_len
        firsts, whole = bounds[:-1], np.diff(bounds)
        # Plain text has a loss from its first token on. It is never cut short, and each piece repeats the last token
        # of the one before, so that every token is predicted once.
        plain, step = self._inside(firsts), max(1, size - 1)
        counts = np.where(plain, -((1 - whole) // step), 1)
        owners = np.repeat(np.arange(len(firsts)), counts)
        starts = firsts[owners] + (np.arange(len(owners)) - (counts.cumsum() - counts)[owners]) * step
        lengths = np.minimum(bounds[1:][owners] - starts, size)
        labels = self._labels_before(starts + lengths) - self._labels_before(starts + 1)
        cut, unlabeled = int((~plain & (whole > size)).sum()), int((labels == 0).sum())
        starts, lengths = starts[labels > 0], lengths[labels > 0]
        # Each piece is keyed by the first piece of its row, so that rows keep about the order of the file.
        keys = np.empty(len(starts), np.int64)
        for stretch in np.array_split(np.arange(len(starts)), len(starts) // _PACKED_TOGETHER + 1):
            rows = best_fit(lengths[stretch], size)
            keys[stretch] = stretch[np.unique(rows, return_index=True)[1][rows]]
        order = np.argsort(keys, kind="stable")
        edges = np.append(np.unique(keys[order], return_index=True)[1], len(order))
        return Packing(starts[order], lengths[order], edges, int(labels.sum()), int((~plain).sum()), cut, unlabeled)

    def fill(self, arrays: Arrays, rows: _Offsets, samples: _Offsets) -> None:
        starts, lengths, bounds = self.packing[:3]

        def fill_row(number: int) -> None:
            row, own = rows[number], slice(*bounds[samples[number] : samples[number] + 2])
            columns = [0, *lengths[own].cumsum().tolist()]
            for start, (first, stop) in zip(starts[own].tolist(), pairwise(columns), strict=True):
                arrays["windows"][row, first:stop] = self._read(start, start + stop - first)
                following = np.arange(start + 1, start + stop - first)
                arrays["labeled"][row, first : stop - 1] = self.labels_all or self._inside(following)
                arrays["labeled"][row, stop - 1] = False
            # The padding is one more document.
            arrays["starts"][row] = np.repeat(columns, np.diff([*columns, self.seq_len]))
            arrays["positions"][row] -= arrays["starts"][row]

        self.stream.each(fill_row, range(len(rows)))

    def notes(self) -> list[str]:
        packing, name = self.packing, self.stream.name
        full = packing.lengths.sum() / (self.samples * self.seq_len)
        text = f"{name}: {packing.conversations:,} conversation(s) in {self.samples:,} row(s), {full:.1%} full. "
        text += f"{self.labels / packing.lengths.sum():.0%} of their tokens have a loss."
        if packing.cut:
            text += f" {packing.cut:,} of them are longer than model.seq_len, and are cut."
        if packing.unlabeled:
            text += f" {packing.unlabeled:,} have no token to train on, and are left out."
        return [text]

    @property
    def _documents(self) -> _Offsets:
        """Where each document starts, and where the last one ends."""
        ends = self.stream.document_ends
        assert ends is not None
        return np.append(
            self.start, ends[ends.searchsorted(self.start, "right") : ends.searchsorted(self.stop, "right")]
        )

    @property
    def _edges(self) -> _Offsets:
        assert self.stream.label_edges is not None
        return self.stream.label_edges

    def _inside(self, offsets: _Offsets) -> NDArray[np.bool_]:
        return (self._edges.searchsorted(offsets, "right") & 1).astype(np.bool_)

    def _labels_before(self, offsets: _Offsets) -> _Offsets:
        if self.labels_all:
            return offsets
        edges, passed = self._edges, self._edges.searchsorted(offsets, "right")
        closed = np.append(0, (edges[1::2] - edges[::2]).cumsum())[passed // 2]
        return np.asarray(closed + (passed & 1) * (offsets - np.append(0, edges)[passed]))

    def _read(self, start: int, stop: int) -> Ids:
        ids = self.stream.read(start, stop)
        check_ids(self.stream, ids[None], np.array([start]), self.bound)
        return ids
