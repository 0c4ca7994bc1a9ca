"""Muon for the blocks' matrices, and AdamW for everything else."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from turnout.api import Optimizer, Precision, Weight
from turnout_plugins.optimizers.adamw import AdamW, Beta, FusedAdamW

_QUINTIC = (3.4445, -4.7750, 2.0315)
"""Keller Jordan's coefficients, which lift small singular values fastest and leave all of them near 1."""
_ADAMW_RMS = 0.2
"""The typical size of an AdamW update. Muon's is scaled to match, so that one `lr` suits both."""
_STACK_ELEMENTS = 2**24
"""Matrices of one shape are orthogonalized together, up to this many elements on each rank."""


class Muon(AdamW):
    """Orthogonalized Nesterov momentum for the blocks' matrices. AdamW's options apply to the other weights."""

    momentum: Beta = 0.95
    """The decay rate of the matrices' momentum."""
    ns_steps: Annotated[int, Field(gt=0, le=100)] = 5
    """Newton-Schulz iterations."""

    def build(self, weights: Sequence[Weight], precision: Precision) -> Optimizer:
        # fp16 has too little range for the iteration.
        return MuonWithAdamW(self, weights, torch.bfloat16 if precision.compute == torch.bfloat16 else torch.float32)


def orthogonalize(matrices: Tensor, steps: int, dtype: torch.dtype) -> Tensor:
    """Bring the singular values of each of (count, rows, columns) matrices near 1, computing in `dtype`."""
    tall = matrices.shape[1] > matrices.shape[2]
    x: Tensor = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)).to(dtype)
    a, b, c = _QUINTIC
    for _ in range(steps):
        gram = x.mT @ x if tall else x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        polynomial.diagonal(dim1=1, dim2=2).add_(a)
        x = x @ polynomial if tall else polynomial @ x
    return x


class MuonWithAdamW(Optimizer):
    """Each matrix is orthogonalized whole, on one of its ranks, so the update does not depend on the mesh."""

    def __init__(self, options: Muon, weights: Sequence[Weight], dtype: torch.dtype) -> None:
        self._options, self._weights, self._dtype = options, weights, dtype
        hidden = [n for n, weight in enumerate(weights) if _has_matrices(weight)]
        self._others = sorted(set(range(len(weights))) - set(hidden))
        self._stacks = list(_stacks(weights, hidden))
        self._adamw = FusedAdamW(options, [weights[n] for n in self._others])
        self.state = {weights[n].name: {"momentum": torch.zeros_like(weights[n].values)} for n in hidden}
        self.state |= self._adamw.state

    def step(self, grads: Sequence[Tensor], lr: float, divisor: Tensor, skip: Tensor) -> None:
        # A skipped step is one of size zero, since a branch would make the host wait for a GPU.
        options, taken = self._options, (~skip).float()
        # Dividing by infinity leaves zeros and NaNs, however large the gradient was.
        divisor = divisor.masked_fill(skip, torch.inf)
        pull, decay = taken * (1 - options.momentum), 1 - taken * (lr * options.weight_decay)
        self._adamw.step([grads[n] for n in self._others], lr, divisor, skip)
        for stack in self._stacks:
            weights, shards = [self._weights[n] for n in stack], [grads[n].div_(divisor).nan_to_num_() for n in stack]
            for weight, shard in zip(weights, shards, strict=True):
                shard.lerp_(self.state[weight.name]["momentum"].lerp_(shard, pull), options.momentum)
            self._orthogonalize(weights, shards)
            size = lr * _ADAMW_RMS * max(weights[0].shape[-2:]) ** 0.5
            for weight, update in zip(weights, shards, strict=True):
                weight.values.mul_(decay).addcmul_(update, taken, value=-size)

    def _orthogonalize(self, weights: Sequence[Weight], shards: Sequence[Tensor]) -> None:
        """Overwrite shards of matrices of one shape. The matrices are dealt to their holders in turn."""
        dealt: list[tuple[Weight, Tensor, int]] = []
        for weight, shard in zip(weights, shards, strict=True):
            if weight.stacked and shard.shape[1:] == weight.shape[1:]:  # Each rank has whole experts, or none.
                self._overwrite(shard)
            else:
                dealt.append((weight, shard, len(dealt) % weight.holders))
        gathered = (weight.gather(shard, holder) for weight, shard, holder in dealt)
        own = {n: whole for n, whole in enumerate(gathered) if whole is not None}
        if own:
            results = torch.stack([*own.values()])
            self._overwrite(results.flatten(0, -3))
            own = dict(zip(own, results, strict=True))
        for n, (weight, shard, holder) in enumerate(dealt):
            weight.scatter(own.get(n), shard, holder)

    def _overwrite(self, matrices: Tensor) -> None:
        for some in matrices.split(_at_once(matrices.shape[1:])) if len(matrices) else ():
            some.copy_(orthogonalize(some, self._options.ns_steps, self._dtype))


def _has_matrices(weight: Weight) -> bool:
    """In a stack, each expert's is a matrix of its own."""
    return weight.name.startswith("blocks.") and len(weight.shape) == (3 if weight.stacked else 2)


def _at_once(shape: Sequence[int]) -> int:
    return max(1, _STACK_ELEMENTS // math.prod(shape))


def _stacks(weights: Sequence[Weight], indices: Sequence[int]) -> Iterator[list[int]]:
    by_shape = defaultdict(list)
    for index in indices:
        by_shape[weights[index].shape].append(index)
    for shape, alike in by_shape.items():
        most = _at_once(shape) * weights[alike[0]].holders
        yield from (alike[start : start + most] for start in range(0, len(alike), most))
