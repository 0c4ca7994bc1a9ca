"""A loss gets the last hidden states and the output projection, so it may avoid holding the logits."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from turnout.contracts.block import Output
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
    cap: float | None = None
    """If set, each logit is `cap * tanh(logit / cap)`. Only a loss whose builder sets `applies_cap` gets one."""

    def logits(self, hidden: Tensor) -> Tensor:
        """(tokens, d_model) to (tokens, size), in fp32 or wider, capped if need be."""
        logits = F.linear(hidden, self.weight)[:, : self.size]
        return soft_cap(logits.to(torch.promote_types(logits.dtype, torch.float32)), self.cap)


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else cap * torch.tanh(logits / cap)


class Loss(Protocol):
    def __call__(self, hidden: Tensor, head: Head, labels: Tensor, grad: Tensor | None) -> Tensor | Output:
        """The fp32 sum of the losses of those tokens whose label is a row of `head`.

        `hidden` is (tokens, d_model) in the compute dtype, and `labels` is (tokens,), with `IGNORE` for none.
        `grad` is the 0-dim fp32 gradient that the sum is expected to get, or None when it will get none. A loss
        that forms its gradients early must scale them by it from the start, or they underflow in fp16.
        Further terms go in an `Output`. Validation never calls a loss: it is always plain cross-entropy.
        """


class LossBuilder(Resolvable):
    """The contract of the `loss` kind."""

    holds_logits: ClassVar[bool] = True
    """Whether the logits of a whole micro-batch are in memory at once, which `train.micro_batch: auto` allows for."""
    applies_cap: ClassVar[bool] = False
    """Whether the loss applies `Head.cap`, as `Head.logits` does. A block that caps its logits needs that."""

    @abstractmethod
    def build(self) -> Loss:
        """The loss function."""
