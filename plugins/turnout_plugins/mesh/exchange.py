"""The two ways in which context-parallel ranks see each other's keys and values."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from turnout.api import widen
from turnout_plugins.mesh.direct import transfer


class Exchange(ABC):
    """Brings each rank's tensor to every rank, while they compute on what they already have."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.size, self.rank = group, group.size(), group.rank()

    @abstractmethod
    def visit(self, own: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Each rank's number and contiguous tensor, this rank's first."""

    @abstractmethod
    def send_home(self, shares: Iterator[tuple[int, Tensor]]) -> Tensor:
        """Given a share for each rank, in the order of `visit`, the fp32 sum of the shares for this rank."""


class AllGather(Exchange):
    """One collective each way. It holds all ranks' tensors for as long as a layer's attention takes."""

    def visit(self, own: Tensor) -> Iterator[tuple[int, Tensor]]:
        parts = own.new_empty((self.size, *own.shape)).unbind()
        arrival = dist.all_gather(list(parts), own, self.group, async_op=True)
        yield self.rank, own
        arrival.wait()
        yield from ((source, part) for source, part in enumerate(parts) if source != self.rank)

    def send_home(self, shares: Iterator[tuple[int, Tensor]]) -> Tensor:
        # Unlike a reduce-scatter, this travels in 16 bits and still adds in fp32.
        sent = torch.stack([share for _, share in sorted(shares, key=lambda pair: pair[0])])
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self.group)
        return widen(received).sum(0)


class Ring(Exchange):
    """Each tensor goes from neighbour to neighbour, with the sum of its shares one step behind."""

    def visit(self, own: Tensor) -> Iterator[tuple[int, Tensor]]:
        held = own
        for step in range(self.size - 1):
            arrival = self._pass_on(held)
            yield (self.rank - step) % self.size, held
            held = arrival()
        yield (self.rank + 1) % self.size, held

    def send_home(self, shares: Iterator[tuple[int, Tensor]]) -> Tensor:
        arrival = self._pass_on(widen(next(shares)[1]))
        for _, share in shares:
            arrival = self._pass_on(arrival().add_(share))
        return arrival()

    def _pass_on(self, sent: Tensor) -> Callable[[], Tensor]:
        """Start sending to the next rank. The result waits for what the previous rank sends."""
        received = torch.empty_like(sent)
        wait = transfer({(self.rank + 1) % self.size: sent}, {(self.rank - 1) % self.size: received}, self.group)

        def arrival() -> Tensor:
            wait()
            return received

        return arrival
