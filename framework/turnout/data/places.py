"""Where a run is in each of its sources, and the order of samples that goes on from there."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from turnout.contracts.partitioner import Partitioner
from turnout.contracts.source import Part
from turnout.data.mixture import Mixture, taken, turns
from turnout.data.overlap import content_key
from turnout.data.recut import SourceOrder
from turnout.data.span import Span

Shuffle = Callable[[int, int], Partitioner]
"""The partitioner for the source with a number and a count of samples."""


class Leg(NamedTuple):
    """A time during which a source was cut into one set of samples."""

    seq_len: int
    samples: int
    read: int


class Place(NamedTuple):
    number: int
    """Of the source, counted as the run and its ancestors first met them. It keys the source's shuffle."""
    legs: tuple[Leg, ...] = ()


@dataclass(frozen=True)
class Bookmark:
    """How far a run and its ancestors have read, up to the end of a step."""

    step: int = 0
    samples: int = 0
    places: dict[str, Place] = field(default_factory=dict)
    """By the source's content. One that a branch leaves out keeps its place, for a later branch."""


@dataclass(frozen=True)
class Reading:
    """A run's sources, read on from a bookmark. That of a run with no parent is empty."""

    spans: Sequence[Span]
    weights: Sequence[float]
    global_batch: int
    start: Bookmark

    def partitioner(self, shuffle: Shuffle) -> Mixture:
        places = list(self._places.values())
        read_by_turns = taken(turns(self.weights), self.start.samples)
        return Mixture(
            dealer=shuffle(places[0].number, self.spans[0].samples),
            shift=self.start.samples - self.start.step * self.global_batch,
            orders=[_order(place, span, shuffle) for place, span in zip(places, self.spans, strict=True)],
            turns=turns(self.weights),
            leads=[place.legs[-1].read - count for place, count in zip(places, read_by_turns, strict=True)],
            first_ids=[0, *accumulate(span.samples for span in self.spans[:-1])],
        )

    def bookmark(self, step: int) -> Bookmark:
        places = dict(self.start.places)
        for (key, (number, (*earlier, last))), count in zip(self._places.items(), self.counts(step), strict=True):
            places[key] = Place(number, (*earlier, last._replace(read=last.read + count)))
        return Bookmark(step, self._samples(step), places)

    def counts(self, step: int) -> list[int]:
        """How many samples each source gives after the start, up to the end of a step."""
        before, after = (taken(turns(self.weights), self._samples(end)) for end in (self.start.step, step))
        return [last - first for first, last in zip(before, after, strict=True)]

    @property
    def read(self) -> list[float]:
        """How many epochs of each source were read before the start."""
        return [sum(leg.read / leg.samples for leg in place.legs) for place in self._places.values()]

    def repeats(self, steps: int) -> Iterator[str]:
        """A note on each source that a run of so many steps reads more than once."""
        for span, weight, before in zip(self.spans, self.weights, self.read, strict=True):
            each_step = self.global_batch * weight / sum(self.weights)
            if (epochs := before + (steps - self.start.step) * each_step / span.samples) > 1:
                within = ", even within a batch" if each_step > span.samples else ""
                yield f"{span.stream.name} has {span.samples:,} sample(s), which repeat{within}: {epochs:,.2f} epochs."

    def notes(self, mixture: Mixture, steps: int) -> Iterator[str]:
        """Where a branch of so many steps takes up each source."""
        sources = zip(self.spans, self._places.values(), mixture.orders, self.counts(steps), strict=True)
        for span, (_, legs), order, count in sources:
            name, tokens = span.stream.name, sum(leg.read * leg.seq_len for leg in legs)
            if not tokens:
                yield f"{name} is new to this run, and starts at its beginning."
                continue
            text = f"{name} goes on after {tokens:,} tokens ({tokens / (span.samples * span.seq_len):,.2f} epochs)."
            if span.packed and len(legs) > 1:
                text += " Its conversations are packed into other rows, so it begins a new epoch."
            elif order.rest and len(unseen := order.stretch(0).unseen[legs[-1].read :][:count]):
                total = len(unseen) * span.seq_len
                text += f" It is cut into other samples, so up to {total - unseen.sum():,.0f} of its next {total:,} "
                text += f"tokens ({1 - unseen.sum() / total:.1%}) were already seen in this epoch."
            yield text

    def _samples(self, step: int) -> int:
        return self.start.samples + (step - self.start.step) * self.global_batch

    @cached_property
    def _places(self) -> dict[str, Place]:
        """Of each source at the start. The last leg is the one that this run adds to."""
        known, places, copies = dict(self.start.places), {}, Counter[str]()
        for span in self.spans:
            content = content_key(span.stream, Part(span.stream.name, 0, span.stream.length))
            copies[content] += 1
            key = f"{content}:{copies[content]}"
            number, legs = known.setdefault(key, Place(len(known)))
            legs = tuple(leg for leg in legs if leg.read)
            goes_on = legs and (legs[-1].seq_len, legs[-1].samples) == (span.seq_len, span.samples)
            places[key] = Place(number, legs if goes_on else (*legs, Leg(span.seq_len, span.samples, 0)))
        return places


def _order(place: Place, span: Span, shuffle: Shuffle) -> SourceOrder:
    if span.packed:  # A row of one packing shares no more with one row of another than with the rest.
        epochs = shuffle(place.number, span.samples).order
        return SourceOrder(epochs, span.samples, span.seq_len, first_epoch=len(place.legs) - 1)
    first = place.legs[0]
    order = SourceOrder(shuffle(place.number, first.samples).order, first.samples, first.seq_len)
    for before, leg in pairwise(place.legs):
        order = order.recut(before.read, shuffle(place.number, leg.samples).order, leg.samples, leg.seq_len)
    return order
