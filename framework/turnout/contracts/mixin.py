"""An optimizer mixin gets the precision, and gives loss scaling and the skip decision. It owns no weights."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from turnout.contracts.options import Options
from turnout.contracts.precision import Precision


class Mixin:
    """Scales nothing, and skips only a step whose gradients are not finite.

    A step calls `get_grad_div_scale`, then `pre_backward` for each micro-batch, then `should_skip_step`
    once, then `pre_zero_grad`.
    """

    scales_loss = False
    """Whether this mixin keeps fp16 gradients from underflowing."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def pre_backward(self, loss: Tensor) -> Tensor:
        """The value to differentiate in place of the loss."""
        return loss

    def pre_backward_by_grad(self, tensor: Tensor, grad: Tensor) -> Tensor:
        """The gradient to send back from a pipeline stage's output. `grad` comes from the next stage, scaled."""
        return grad

    def get_grad_div_scale(self) -> float:
        """The factor that `pre_backward` puts on this step's loss, and that its gradients are divided by."""
        return 1.0

    def should_skip_step(self, grad_norm: Tensor) -> Tensor | bool:
        """Decide from the unscaled global gradient norm, which is the same on every rank.

        Answer with a 0-dim tensor where you can, so that the host does not wait for a GPU.
        """
        return ~grad_norm.isfinite()

    def pre_zero_grad(self) -> None:
        """Called at the end of every step, skipped or not."""

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs, as JSON values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from what `state_dict` gave."""


class MixinBuilder(Options):
    """The contract of the `mixin` kind."""

    @abstractmethod
    def build(self, precision: Precision) -> Mixin:
        """A mixin in its initial state."""
