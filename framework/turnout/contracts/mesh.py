"""A mesh builder gets the world, and gives the meshes and how to apply them. It knows no block class."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, cast

from torch import Tensor

from turnout.arithmetic import portion
from turnout.contracts.attention import AttentionBackend
from turnout.contracts.block import Split
from turnout.contracts.mixin import Mixin
from turnout.contracts.precision import Precision
from turnout.hardware import Device, World
from turnout.model.batch import Batch
from turnout.model.shape import ModelShape
from turnout.plugins.options import Options

if TYPE_CHECKING:
    from turnout.model.gpt import GPT


@dataclass(frozen=True)
class Layout:
    """The arithmetic of a mesh."""

    axes: dict[str, int]
    """The size of each axis, outermost first, under the name of the option that sets it."""
    data: World
    """The data ranks, and the one whose samples this rank works on. Hosts that share samples are one node."""
    parameter_shards: int = 1
    """Into how many parts each layer's stored weights are divided for storage, and gathered for use."""
    sequence_shards: int = 1
    """Into how many parts the tokens of a sample are divided throughout the model."""
    feature_shards: int = 1
    """Into how many parts each block's `Split`, and the vocabulary, are divided."""
    stages: int = 1
    """Over how many ranks the layers are divided."""
    stages_per_rank: int = 1
    """How many runs of consecutive layers each of those ranks has."""
    keeps_gathered: bool = True
    """Whether all of a rank's layers stay gathered through a step, with whole gradients, or only those in use."""
    gathers_at_once: bool = False
    """Whether they are gathered, and their gradients reduced, all together rather than layer by layer."""

    def layers(self, n_layers: int, place: int) -> list[range]:
        """The layers of each stage on the rank at this place in the pipeline. Longer stages come first."""
        total = self.stages * self.stages_per_rank
        return [portion(n_layers, total, stage) for stage in range(place, total, self.stages)]

    def passes(self, least: int) -> int:
        """The micro-batches of a step: one for each stage at least, and in equal rounds where stages interleave."""
        counts = count(max(least, self.stages))
        return next(n for n in counts if self.stages_per_rank == 1 or n % (n // self.stages) == 0)


@dataclass(frozen=True, eq=False)
class Weight:
    """One rank's box of a stored fp32 parameter: all that initialization, optimizers and checkpoints see."""

    name: str
    shape: tuple[int, ...]
    """Of the whole parameter."""
    values: Tensor
    """The box, as a plain tensor that shares the stored weights' memory. It may be empty."""
    offset: tuple[int, ...]
    """Where the box starts in the whole parameter."""
    owned: bool = True
    """Of the ranks that hold the same box, exactly one owns it: that one counts it and saves it."""
    trainable: bool = True
    """False for a parameter that its module froze. Its gradient is zero, and no optimizer may move it."""

    def part(self, whole: Tensor) -> Tensor:
        """This rank's box of a tensor that has the whole parameter's shape."""
        return whole[tuple(slice(a, a + n) for a, n in zip(self.offset, self.values.shape, strict=True))]

    @property
    def holders(self) -> int:
        """The ranks that run this weight's layer. An optimizer that needs whole tensors can share its work among them.

        All of them must make the same calls of `gather` and `scatter`, with a `holder` from 0 up to this number.
        """
        return 1

    def gather(self, box: Tensor, holder: int) -> Tensor | None:
        """The whole tensor from each rank's box of it, on one holder. The others get None."""
        return box

    def scatter(self, whole: Tensor | None, box: Tensor, holder: int) -> None:
        """Fill each rank's box from the whole tensor that one holder has."""
        box.copy_(cast(Tensor, whole))


@dataclass(frozen=True)
class Objective:
    """How a sum of token losses becomes the value to differentiate."""

    mixin: Mixin
    tokens: Tensor
    """The real tokens of the global batch, as a 0-dim fp32 tensor."""

    def __call__(self, loss_sum: Tensor) -> Tensor:
        return self.mixin.pre_backward(loss_sum / self.tokens)

    @property
    def grad(self) -> Tensor:
        """The gradient that a loss sum will get, for `GPT.forward`."""
        return self.mixin.get_grad_div_scale() / self.tokens


class ShardedModel(ABC):
    """A model laid out on a mesh.

    It is given this data rank's micro-batches whole, on the device, and splits them as it needs. Every rank
    gets as many, of the same sizes. A loss that it returns is this rank's share, a detached 0-dim fp32 tensor:
    the shares of all ranks in the world add up to the sum over all tokens.
    """

    weights: Sequence[Weight]
    """Others write to these between calls, and each call uses what they then hold."""

    @abstractmethod
    def forward_backward(self, batches: Sequence[Batch], objective: Objective) -> tuple[Tensor, list[Tensor]]:
        """The loss share, and for each weight its box of the fp32 gradient, summed over the global batch.

        The gradients are the caller's to change, and are not kept.
        """

    @abstractmethod
    def forward(self, batches: Sequence[Batch]) -> Tensor:
        """The loss share alone, without autograd."""


class Mesh(ABC):
    """A layout on live processes. Assembly calls these methods in this order."""

    layout: Layout

    def wrap_attention(self, backend: AttentionBackend) -> AttentionBackend:
        """The back end that blocks get, which reaches the keys and values that other ranks hold."""
        return backend

    def split(self, model: GPT, split: Split | None) -> None:  # noqa: B027 (most meshes divide no features)
        """Divide the model's features, in place, while its parameters are on the meta device."""

    @abstractmethod
    def shard(self, model: GPT) -> ShardedModel:
        """Give this rank's parameters memory, left uninitialized, under `model.precision`."""


class MeshBuilder(Options):
    """The contract of the `mesh` kind."""

    @abstractmethod
    def layout(self, world: World, shape: ModelShape, split: Split | None) -> Layout:
        """Pure arithmetic, for any cluster. Raises `UserError` for a layout that cannot work."""

    @abstractmethod
    def build(self, layout: Layout, device: Device, precision: Precision) -> Mesh:
        """The mesh. With more than one rank, the default process group is already up."""
