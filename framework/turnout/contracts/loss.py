"""A loss gets the last hidden states and the output projection, so it may avoid holding the logits."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol

from torch import Tensor

from turnout.contracts.resolvable import Resolvable


@dataclass(frozen=True)
class Head:
    """The output projection, or one rank's rows of it."""

    weight: Tensor
    """(rows, d_model), in the compute dtype. Rows from `size` on are padding, and take no part in the softmax."""
    size: int
    first_id: int = 0
    """The token id of row 0."""
    merge: Callable[[Tensor], Tensor] | None = None
    """Where other ranks hold the other rows: from each token's logsumexp over these rows, (tokens,) in fp32,
    to its logsumexp over all. It is differentiable, and all those ranks must call it alike."""


class Loss(Protocol):
    def __call__(self, hidden: Tensor, head: Head, labels: Tensor, grad: Tensor | None) -> Tensor:
        """The fp32 sum of the losses of those tokens whose label is a row of `head`.

        `hidden` is (tokens, d_model) in the compute dtype, and `labels` is (tokens,), with `IGNORE` for none.
        `grad` is the 0-dim fp32 gradient that the sum is expected to get, or None when it will get none. A loss
        that forms its gradients early must scale them by it from the start, or they underflow in fp16.
        """


class LossBuilder(Resolvable):
    """The contract of the `loss` kind."""

    holds_logits: ClassVar[bool] = True
    """Whether the logits of a whole micro-batch are in memory at once, which `train.micro_batch: auto` allows for."""

    @abstractmethod
    def build(self) -> Loss:
        """The loss function."""
