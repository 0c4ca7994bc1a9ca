"""The order of one source's samples, where its tokens were cut into other samples earlier in the epoch.

A longer sample spans several of the earlier ones, of which a shuffled run has read some. Each new sample belongs to
the earlier one that holds its middle token. So the earlier samples that are left give each new one at most once, and
about as many tokens as the epoch has left. Those with the fewest tokens that were seen come first.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

STRETCH = 2**22
"""The rest of an epoch is cut anew this many samples at a time, which bounds the memory and the wait."""


class Stretch(NamedTuple):
    """Consecutive samples of an order."""

    ids: Indices
    unseen: NDArray[np.float64]
    """How many of each one's tokens are new in the epoch."""

    def after(self, count: int) -> "Stretch":
        return Stretch(self.ids[count:], self.unseen[count:])


@dataclass(frozen=True)
class SourceOrder:
    """The `rest` of an epoch that was begun with other samples, and then whole epochs from `first_epoch`."""

    epochs: Callable[[Indices], Indices]
    """A partitioner's order."""
    samples: int
    seq_len: int
    rest: Sequence[Callable[[], Stretch]] = ()
    first_epoch: int = 0
    _ends: list[int] = field(default_factory=lambda: [0], init=False)
    """Where each stretch of the rest ends, as far as they have been needed, after a 0."""

    def __call__(self, positions: Indices) -> Indices:
        ends = self._ends_through(int(positions.max()))
        numbers, ids = np.searchsorted(ends, positions, "right") - 1, np.empty_like(positions)
        for number in np.unique(numbers).tolist():
            inside = positions[numbers == number] - ends[number]
            if number < len(self.rest):
                ids[numbers == number] = self.stretch(number).ids[inside]
            else:
                ids[numbers == number] = self.epochs(inside + self.first_epoch * self.samples)
        return ids

    def __post_init__(self) -> None:
        object.__setattr__(self, "stretch", lru_cache(maxsize=2)(self.stretch))

    def stretch(self, number: int) -> Stretch:
        return self.rest[number]()

    def recut(self, read: int, epochs: Callable[[Indices], Indices], samples: int, seq_len: int) -> Self:
        """The order that follows this one's first `read` positions, in other samples."""
        next_epoch, left = self._left(read)
        rest = [partial(_recut, stretch, self.seq_len, samples, seq_len) for stretch in left]
        return type(self)(epochs, samples, seq_len, rest, next_epoch)

    def _ends_through(self, position: int) -> list[int]:
        while len(self._ends) <= len(self.rest) and self._ends[-1] <= position:
            self._ends.append(self._ends[-1] + len(self.stretch(len(self._ends) - 1).ids))
        return self._ends

    def _left(self, read: int) -> tuple[int, list[Callable[[], Stretch]]]:
        """The number of the next epoch, and what is left of this one."""
        ends = self._ends_through(read)
        if (number := int(np.searchsorted(ends, read, "right")) - 1) < len(self.rest):
            whole, inside = self.rest[number], read - ends[number]
            return self.first_epoch, [lambda: whole().after(inside), *self.rest[number + 1 :]]
        position = read - ends[-1] + self.first_epoch * self.samples
        next_epoch = -(-position // self.samples)
        left = range(position, next_epoch * self.samples)
        return next_epoch, [partial(self._unread, left[n : n + STRETCH]) for n in range(0, len(left), STRETCH)]

    def _unread(self, positions: range) -> Stretch:
        # In pieces that stay in the processor's cache.
        pieces = np.array_split(np.arange(positions.start, positions.stop), len(positions) // 2**13 + 1)
        ids = np.concatenate([self.epochs(piece) for piece in pieces])
        return Stretch(ids, np.full(len(ids), float(self.seq_len)))


def _recut(stretch: Callable[[], Stretch], before: int, samples: int, seq_len: int) -> Stretch:
    """A stretch of samples of the length `before`, as samples of `seq_len`, of which the source has `samples`."""
    old, unseen = stretch()
    first, stop = (np.clip(-((seq_len // 2 - edge * before) // seq_len), 0, samples) for edge in (old, old + 1))
    counts = stop - first
    ids = np.repeat(first - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
    if not len(ids):
        return Stretch(ids, unseen[:0])
    # The count of unseen tokens before an offset rises within each sample that is left, and is flat between them.
    rising = np.argsort(old)
    edges, totals = (old[rising, None] + (0, 1)).ravel() * before, np.repeat(unseen[rising].cumsum(), 2)
    totals[::2] -= unseen[rising]
    new = (np.interp((ids + 1) * seq_len, edges, totals) - np.interp(ids * seq_len, edges, totals)).round()
    order = np.argsort(-new, kind="stable")
    return Stretch(ids[order], new[order])
