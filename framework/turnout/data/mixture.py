"""Weighted mixing, as a function of the position in the run's order.

Each position belongs to one source, and the sources take turns as evenly as their weights allow. Each source
goes through epochs of its own, so none of its samples comes twice before all have come once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from turnout.contracts.partitioner import Partitioner
from turnout.data.recut import SourceOrder

_MAX_DENOMINATOR = 2**31
"""Keeps the products below within 63 bits."""


def turns(weights: Sequence[float]) -> list[Fraction]:
    """For each source, the fraction that it takes of the positions that the sources before it leave."""
    exact = [Fraction(str(weight)) for weight in weights]
    return [(weight / sum(exact[n:])).limit_denominator(_MAX_DENOMINATOR) for n, weight in enumerate(exact)]


@dataclass(frozen=True)
class Mixture(Partitioner):
    """The orders of several sources, interleaved. Sample ids run through the sources one after another."""

    dealer: Partitioner
    shift: int
    """Of each step's positions, where earlier steps had another global batch."""
    orders: Sequence[SourceOrder]
    turns: Sequence[Fraction]
    leads: Sequence[int]
    """How many more samples each source has given than these turns would have taken, where others came before."""
    first_ids: Sequence[int]

    def order(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        ids, unfilled = np.empty_like(positions), np.arange(len(positions))
        for source, turn, lead, first_id in zip(self.orders, self.turns, self.leads, self.first_ids, strict=True):
            before = _taken(positions, turn)
            own = _taken(positions + 1, turn) > before
            if own.any():
                ids[unfilled[own]] = first_id + source(before[own] + lead)
            positions, unfilled = (positions - before)[~own], unfilled[~own]
        return ids

    def deal(self, step: int, rank: int) -> NDArray[np.int64]:
        return self.dealer.deal(step, rank) + self.shift

    def state_dict(self) -> dict[str, Any]:
        return self.dealer.state_dict()


def taken(turns: Sequence[Fraction], count: int) -> list[int]:
    """How many of the first `count` positions each source takes."""
    counts: list[int] = []
    for turn in turns:
        counts.append(int(_taken(np.array(count - sum(counts)), turn)))
    return counts


def _taken(count: NDArray[np.int64], turn: Fraction) -> NDArray[np.int64]:
    """How many of the first `count` positions a source takes: `count * turn`, rounded."""
    periods, rest = np.divmod(count, turn.denominator)
    return np.asarray(periods * turn.numerator + (rest * turn.numerator + turn.denominator // 2) // turn.denominator)
