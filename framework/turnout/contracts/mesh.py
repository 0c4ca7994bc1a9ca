"""What a mesh gives the core: its arithmetic, and a model that runs on it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from torch import Tensor

from turnout.base.arithmetic import portion
from turnout.base.hardware import World
from turnout.contracts.batch import Batch
from turnout.contracts.mixin import Mixin
from turnout.contracts.weight import Weight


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
    expert_shards: int = 1
    """Over how many of the ranks that divide the stored weights the experts of each `Experts` layer are dealt."""

    def layers(self, n_layers: int, place: int) -> list[range]:
        """The layers of each stage on the rank at this place in the pipeline. Longer stages come first."""
        total = self.stages * self.stages_per_rank
        return [portion(n_layers, total, stage) for stage in range(place, total, self.stages)]

    def storage_axis(self, shape: Sequence[int]) -> int:
        """Where to cut a rank's stack of experts for storage: between them, unless only their rows divide evenly."""
        parts = self.parameter_shards // self.expert_shards
        return int(shape[0] % parts != 0 and shape[1] % parts == 0)

    def passes(self, least: int) -> int:
        """The micro-batches of a step: one for each stage at least, and in equal rounds where stages interleave."""
        counts = count(max(least, self.stages))
        return next(n for n in counts if self.stages_per_rank == 1 or n % (n // self.stages) == 0)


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
        """The loss share, and for each weight its shard of the fp32 gradient, summed over the global batch.

        The gradients are the caller's to change, and are not kept. A frozen weight's has no elements.
        """

    @abstractmethod
    def forward(self, batches: Sequence[Batch]) -> Tensor:
        """The loss share alone, without autograd."""
