"""Where each rank's box of a parameter lies, and how the boxes are put together again."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from turnout.api import Weight
from turnout_plugins.mesh.axes import portion


@dataclass(frozen=True)
class Cut:
    """One axis of a tensor, divided among the ranks of a mesh."""

    axis: int
    sizes: Sequence[int]
    mesh: DeviceMesh

    @classmethod
    def evenly(cls, axis: int, total: int, mesh: DeviceMesh) -> "Cut":
        return cls(axis, [len(portion(total, mesh.size(), rank)) for rank in range(mesh.size())], mesh)

    @classmethod
    def like_fsdp(cls, rows: int, mesh: DeviceMesh) -> "Cut":
        """FSDP cuts as `torch.chunk` does, so the last ranks may get fewer rows, or none."""
        most = -(-rows // mesh.size())
        return cls(0, [min(most, max(0, rows - rank * most)) for rank in range(mesh.size())], mesh)

    @property
    def start(self) -> int:
        return sum(self.sizes[: self.mesh.get_local_rank()])

    def part(self, whole: Tensor) -> Tensor:
        return whole.narrow(self.axis, self.start, self.sizes[self.mesh.get_local_rank()])

    def gather(self, part: Tensor) -> Tensor:
        if len(self.sizes) == 1:
            return part
        # gloo gathers only equal parts. The first is the longest.
        padded = part.new_empty((*part.shape[: self.axis], self.sizes[0], *part.shape[self.axis + 1 :]))
        padded.narrow(self.axis, 0, part.shape[self.axis]).copy_(part)
        parts = [torch.empty_like(padded) for _ in self.sizes]
        dist.all_gather(parts, padded, self.mesh.get_group())
        return torch.cat(
            [got.narrow(self.axis, 0, size) for got, size in zip(parts, self.sizes, strict=True)], self.axis
        )


@dataclass(frozen=True, eq=False)
class CutWeight(Weight):
    cuts: Sequence[Cut] = ()
    """What was done to the whole parameter, in order, to leave this box."""

    def gather(self, box: Tensor) -> Tensor:
        for cut in reversed(self.cuts):
            box = cut.gather(box)
        return box
