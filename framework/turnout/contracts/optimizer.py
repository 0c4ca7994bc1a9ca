"""An optimizer gets each rank's shards of the weights as plain tensors, so it works on every mesh."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from pydantic import NonNegativeFloat
from torch import Tensor

from turnout.contracts.precision import Precision
from turnout.contracts.resolvable import Resolvable
from turnout.contracts.weight import Weight


class Optimizer(ABC):
    state: dict[str, dict[str, Tensor]]
    """Named tensors for each weight, by its name. Each is 0-dim or has the shape of the weight's shard.

    They exist from the start: checkpoints save them, and load into them in place.
    """

    @abstractmethod
    def step(self, grads: Sequence[Tensor], lr: float, divisor: Tensor, skip: Tensor) -> None:
        """Update the weights with `grads / divisor`, which unscales and clips them at once.

        If `skip` is true, change nothing. Both are 0-dim tensors on the device, and alike on every rank.
        """


class OptimizerBuilder(Resolvable):
    """The contract of the `optimizer` kind."""

    lr: NonNegativeFloat = 3e-4
    """The peak learning rate, which the schedule scales."""
    adapter_lr: NonNegativeFloat | None = None
    """It takes the place of `lr` in a run that has an adapter. Setting `lr` drops one that was inherited."""

    @abstractmethod
    def build(self, weights: Sequence[Weight], precision: Precision) -> Optimizer:
        """An optimizer for these weights, which are already filled. A block's are named `blocks.*`."""
