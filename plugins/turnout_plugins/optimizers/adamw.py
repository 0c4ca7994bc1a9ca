"""AdamW, as one fused pass over each weight that also unscales and clips its gradient."""

from collections.abc import Sequence
from typing import Annotated, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from turnout.api import Device, Optimizer, OptimizerBuilder, Precision, Weight
from turnout_plugins.kernels import adamw
from turnout_plugins.kernels.op import Function
from turnout_plugins.kernels.selection import WithKernels

Beta = Annotated[float, Field(ge=0, lt=1)]


class AdamW(WithKernels, OptimizerBuilder):
    """Adam with decoupled weight decay."""

    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """The decay rates of the two moments."""
    eps: PositiveFloat = 1e-8
    """Added to the root of the second moment."""
    weight_decay: NonNegativeFloat = 0.1
    """Applies to matrices, and not to biases or norm gains."""

    def resolve(self, device: Device, precision: Precision) -> Self:
        # The update is in fp32 under every policy.
        return self.select("optimizer", ["adamw"], device, Precision())

    def build(self, weights: Sequence[Weight], precision: Precision) -> Optimizer:
        return FusedAdamW(self, weights)


class FusedAdamW(Optimizer):
    def __init__(self, options: AdamW, weights: Sequence[Weight]) -> None:
        self._options = options
        self._update: Function = adamw.adamw if options._native else adamw.reference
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
                self._groups.append((members, [weights[n].values for n in members], tensors, decay))

    def step(self, grads: Sequence[Tensor], lr: float, divisor: Tensor, skip: Tensor) -> None:
        betas, eps = self._options.betas, self._options.eps
        for members, values, state, decay in self._groups:
            self._update(
                values, [grads[n].contiguous() for n in members], *state, lr, *betas, decay, eps, divisor, skip
            )
