"""The one wrapper that joins any optimizer to any mixin on any mesh."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from turnout.base import internals
from turnout.contracts.mixin import Mixin
from turnout.contracts.optimizer import Optimizer
from turnout.contracts.weight import Weight


@dataclass(frozen=True)
class MixedOptimizer:
    """Decides whether to step, and by what to divide the gradients. The update makes the only pass that writes."""

    optimizer: Optimizer
    mixin: Mixin
    weights: Sequence[Weight]
    """Those that learn. A pipeline stage that is frozen has none."""
    clip: float | None
    device: str | torch.device = "cpu"

    def squared_norm(self, grads: Sequence[Tensor]) -> Tensor:
        """This rank's share of the squared norm of the whole, still scaled, gradient."""
        owned = [grad for weight, grad in zip(self.weights, grads, strict=True) if weight.owned and grad.numel()]
        if not owned:
            return torch.zeros((), device=self.device)
        if owned[0].is_cuda:
            return torch.stack(internals.foreach_norm(owned)).square().sum()
        # On a CPU `dot` is threaded, and more exact than a norm. The many small vectors share one call.
        parts = [grad.flatten() for grad in owned if grad.ndim != 1]
        if vectors := [grad for grad in owned if grad.ndim == 1]:
            parts.append(torch.cat(vectors))
        return torch.stack([torch.dot(part, part) for part in parts]).sum()

    def step(self, grads: Sequence[Tensor], squared_norm: Tensor, lr: float) -> tuple[Tensor, Tensor]:
        """Update the weights, given the sum of all ranks' shares. Returns the unscaled norm, and the skip decision."""
        scale = self.mixin.get_grad_div_scale()
        norm = squared_norm.sqrt() / scale
        # Whatever a mixin says, a gradient that is not finite never reaches the weights.
        skip = ~norm.isfinite() | self.mixin.should_skip_step(norm)
        excess = ((norm + 1e-6) / self.clip).clamp(min=1) if self.clip else torch.ones_like(norm)
        self.optimizer.step(grads, lr, scale * excess, skip)
        self.mixin.pre_zero_grad()
        return norm, skip

    def state_shards(self) -> list[Weight]:
        """The optimizer's state as shards named `<weight>:<key>`, which checkpoints treat like weights."""
        shards = []
        for weight in self.weights:
            for key, values in self.optimizer.state.get(weight.name, {}).items():
                shard = Weight(f"{weight.name}:{key}", weight.shape, values, weight.offset, weight.owned)
                if values.ndim == 0:
                    first = weight.owned and not any(weight.offset) and weight.values.numel() > 0
                    shard = replace(shard, shape=(), offset=(), owned=first)
                shards.append(shard)
        return shards
