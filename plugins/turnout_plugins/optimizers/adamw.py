"""AdamW, as one fused pass over each weight that also unscales and clips its gradient."""

from collections.abc import Sequence
from typing import Annotated, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from turnout.api import (
    AdamRates,
    AdamState,
    Optimizer,
    OptimizerBuilder,
    Precision,
    Select,
    Weight,
    WithKernels,
)

Beta = Annotated[float, Field(ge=0, lt=1)]


class AdamW(WithKernels, OptimizerBuilder):
    """Adam with decoupled weight decay."""

    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """The decay rates of the two moments."""
    eps: PositiveFloat = 1e-8
    """Added to the root of the second moment."""
    weight_decay: NonNegativeFloat = 0.1
    """Applies to matrices, and not to biases or norm gains."""

    operations = ("adamw",)

    def with_kernels(self, select: Select, precision: Precision) -> Self:
        # The update is in fp32 under every policy.
        return super().with_kernels(select, Precision())

    def build(self, weights: Sequence[Weight], precision: Precision) -> Optimizer:
        return FusedAdamW(self, weights)


class FusedAdamW(Optimizer):
    def __init__(self, options: AdamW, weights: Sequence[Weight]) -> None:
        self._options, self._kernels = options, options.runs_on
        self.state = {
            weight.name: {
                "step": weight.values.new_zeros(()),
                "exp_avg": torch.zeros_like(weight.values),
                "exp_avg_sq": torch.zeros_like(weight.values),
            }
            for weight in weights
        }
        self._groups = []
        for matrices, decay in ((True, options.weight_decay), (False, 0.0)):
            members = [n for n, w in enumerate(weights) if (len(w.shape) > 1) == matrices and w.values.numel()]
            states = [self.state[weights[n].name] for n in members]
            tensors = [[state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step")]
            if members:
                self._groups.append((members, AdamState([weights[n].values for n in members], *tensors), decay))

    def step(self, grads: Sequence[Tensor], lr: float, divisor: Tensor, skip: Tensor) -> None:
        betas, eps = self._options.betas, self._options.eps
        for members, state, decay in self._groups:
            rates = AdamRates(lr, *betas, decay, eps)
            self._kernels.adamw(state, [grads[n].contiguous() for n in members], rates, divisor, skip)
