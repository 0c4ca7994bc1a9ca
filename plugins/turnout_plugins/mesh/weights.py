"""How a parameter is spread over ranks, one mesh at a time, and the way back to the whole."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from turnout.api import Weight, portion


class Spread(ABC):
    """What the ranks of one mesh each get of a tensor."""

    owns: bool
    """Whether this rank is the first to have its part."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.group, self.size, self.rank = mesh.get_group(), mesh.size(), mesh.get_local_rank()

    def start(self, axis: int) -> int:
        """Where this rank's part starts along an axis."""
        return 0

    @abstractmethod
    def gather(self, part: Tensor, root: int) -> Tensor | None:
        """The whole tensor on the root, and None elsewhere."""

    @abstractmethod
    def scatter(self, whole: Tensor | None, part: Tensor, root: int) -> None:
        """Fill each rank's part from the root's whole."""

    def empty_whole(self, part: Tensor) -> Tensor:
        return torch.empty_like(part)


class Copies(Spread):
    """Each gets all of it."""

    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__(mesh)
        self.owns = self.rank == 0

    def gather(self, part: Tensor, root: int) -> Tensor | None:
        return part if self.rank == root else None

    def scatter(self, whole: Tensor | None, part: Tensor, root: int) -> None:
        if whole is not None:
            part.copy_(whole)
        dist.broadcast(part, group=self.group, group_src=root)


class Cut(Spread):
    """Each gets a piece of one axis. The first piece is the longest."""

    owns = True

    def __init__(self, mesh: DeviceMesh, axis: int, sizes: list[int]) -> None:
        super().__init__(mesh)
        self._axis, self._sizes = axis, sizes

    @classmethod
    def evenly(cls, mesh: DeviceMesh, axis: int, total: int) -> "Cut":
        return cls(mesh, axis, [len(portion(total, mesh.size(), rank)) for rank in range(mesh.size())])

    @classmethod
    def like_fsdp(cls, sharded: Tensor, mesh: DeviceMesh) -> "Cut":
        """FSDP cuts as `torch.chunk` does, so the last ranks may get fewer rows, or none."""
        axis = cast(Shard, cast(DTensor, sharded).placements[-1]).dim
        rows = sharded.shape[axis]
        most = -(-rows // mesh.size())
        return cls(mesh, axis, [min(most, max(0, rows - rank * most)) for rank in range(mesh.size())])

    def start(self, axis: int) -> int:
        return sum(self._sizes[: self.rank]) if axis == self._axis else 0

    def part(self, whole: Tensor) -> Tensor:
        return whole.narrow(self._axis, self.start(self._axis), self._sizes[self.rank])

    def gather(self, part: Tensor, root: int) -> Tensor | None:
        sent = self._padded(part)
        parts = [torch.empty_like(sent) for _ in self._sizes] if self.rank == root else None
        dist.gather(sent, parts, group=self.group, group_dst=root)
        if parts is None:
            return None
        return torch.cat([got.narrow(self._axis, 0, n) for got, n in zip(parts, self._sizes, strict=True)], self._axis)

    def scatter(self, whole: Tensor | None, part: Tensor, root: int) -> None:
        parts = (
            None if whole is None else [self._padded(p) for p in whole.to(part.dtype).split(self._sizes, self._axis)]
        )
        received = self._empty(part, self._sizes[0])
        dist.scatter(received, parts, group=self.group, group_src=root)
        part.copy_(received.narrow(self._axis, 0, part.shape[self._axis]))

    def empty_whole(self, part: Tensor) -> Tensor:
        return self._empty(part, sum(self._sizes))

    def _empty(self, like: Tensor, length: int) -> Tensor:
        return like.new_empty((*like.shape[: self._axis], length, *like.shape[self._axis + 1 :]))

    def _padded(self, part: Tensor) -> Tensor:
        """The collectives take only contiguous parts of one size."""
        missing = self._sizes[0] - part.shape[self._axis]
        return torch.cat([part, self._empty(part, missing)], self._axis) if missing else part.contiguous()


@dataclass(frozen=True, eq=False)
class SpreadWeight(Weight):
    """A holder's number has a digit for each spread: its rank there."""

    spreads: Sequence[Spread] = ()
    """Those that lead from the whole parameter to this shard, the last one first."""

    @property
    def holders(self) -> int:
        return math.prod(spread.size for spread in self.spreads)

    def gather(self, shard: Tensor, holder: int) -> Tensor | None:
        for spread in self.spreads:
            holder, root = divmod(holder, spread.size)
            if (larger := spread.gather(shard, root)) is None:
                return None
            shard = larger
        return shard

    def scatter(self, whole: Tensor | None, shard: Tensor, holder: int) -> None:
        _scatter(self.spreads, whole, shard, holder)


def _scatter(spreads: Sequence[Spread], whole: Tensor | None, shard: Tensor, holder: int) -> None:
    """Retrace `gather`: the root of a spread first gets its whole through the ones beyond."""
    spread, *beyond = spreads
    holder, root = divmod(holder, spread.size)
    if beyond and spread.rank == root:
        whole, outer = spread.empty_whole(shard), whole
        _scatter(beyond, outer, whole, holder)
    spread.scatter(whole, shard, root)
