"""AdamW, as one fused pass over each weight that also unscales and clips its gradient."""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from turnout.api import Optimizer, OptimizerBuilder, Precision, Weight

Beta = Annotated[float, Field(ge=0, lt=1)]


class AdamW(OptimizerBuilder):
    """Adam with decoupled weight decay."""

    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """The decay rates of the two moments."""
    eps: PositiveFloat = 1e-8
    """Added to the root of the second moment."""
    weight_decay: NonNegativeFloat = 0.1
    """Applies to matrices, and not to biases or norm gains."""

    def build(self, weights: Sequence[Weight], precision: Precision) -> Optimizer:
        return FusedAdamW(self, weights)


class FusedAdamW(Optimizer):
    """Calls PyTorch's fused kernel directly: constructing a `torch.optim` class imports the whole compiler."""

    def __init__(self, options: AdamW, weights: Sequence[Weight]) -> None:
        self._options, self._weights = options, weights
        self.state = {
            weight.name: {
                "step": weight.values.new_zeros(()),
                "exp_avg": torch.zeros_like(weight.values),
                "exp_avg_sq": torch.zeros_like(weight.values),
            }
            for weight in weights
        }

    def step(self, grads: Sequence[Tensor], lr: float, divisor: Tensor, skip: Tensor) -> None:
        options, skipped = self._options, skip.float()
        for matrices in (True, False):
            group = [
                (weight.values, grad.contiguous(), *self.state[weight.name].values())
                for weight, grad in zip(self._weights, grads, strict=True)
                if (len(weight.shape) > 1) == matrices and grad.numel()
            ]
            if not group:
                continue
            values, gradients, steps, first, second = map(list, zip(*group, strict=True))
            torch._foreach_add_(steps, [1 - skipped] * len(steps))
            torch._fused_adamw_(
                values,
                gradients,
                first,
                second,
                [],
                steps,
                lr=lr,
                beta1=options.betas[0],
                beta2=options.betas[1],
                weight_decay=options.weight_decay if matrices else 0.0,
                eps=options.eps,
                amsgrad=False,
                maximize=False,
                grad_scale=divisor,
                found_inf=skipped,
            )
