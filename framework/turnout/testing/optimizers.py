"""Checks of an optimizer."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from turnout.base.collective import sum_over_ranks
from turnout.contracts.optimizer import OptimizerBuilder
from turnout.contracts.precision import Precision
from turnout.contracts.weight import Weight
from turnout.testing.fixtures import TOLERANCE, Violation, expect, noise, relative_error
from turnout.testing.lab import Lab

_WEIGHTS: dict[str, tuple[tuple[int, ...], int | None]] = {
    "tokens.weight": ((11, 8), 0),
    "blocks.0.up.weight": ((16, 8), 0),
    "blocks.0.up.bias": ((16,), 0),
    "blocks.0.down.weight": ((8, 16), 1),
    "blocks.0.gate.weight": ((1, 8), 0),
    "norm.weight": ((8,), None),
}
"""Each one's shape, and the axis along which two ranks cut it. The gate leaves one rank an empty shard."""


class _Descent:
    """An optimizer on half the squared length of its weights, whose gradient is the weights themselves."""

    def __init__(self, builder: OptimizerBuilder, lab: Lab, weights: Sequence[Weight] | None = None) -> None:
        self.weights = weights or _wholes()
        # A model sees the memory that the weights had at the start, whatever is later bound to them.
        self.values = {weight.name: weight.values.detach() for weight in self.weights}
        self.optimizer = lab.resolve("optimizer", builder).build(self.weights, Precision())

    def run(self, steps: int, *, lr: float = 0.05, scale: float = 1.0, skip: bool = False) -> "_Descent":
        for _ in range(steps):
            grads = [values * (torch.nan if skip else scale) for values in self.values.values()]
            self.optimizer.step(grads, lr, torch.tensor(scale), torch.tensor(skip))
        return self

    def tensors(self) -> dict[str, Tensor]:
        state = self.optimizer.state
        return self.values | {f"{name}:{key}": each for name, entries in state.items() for key, each in entries.items()}

    def agrees_with(self, other: "_Descent") -> bool:
        return all(relative_error(tensor, other.tensors()[name]) < TOLERANCE for name, tensor in self.tensors().items())


def descends(builder: OptimizerBuilder, lab: Lab) -> None:
    """It moves every weight against its gradient, in place."""
    descent = _Descent(builder, lab).run(5)
    for before, after in zip(_wholes(), descent.weights, strict=True):
        expect(
            after.values.data_ptr() == descent.values[after.name].data_ptr(),
            f"{after.name} was bound to new memory, which the model never sees. Change Weight.values in place, "
            "with add_ or copy_.",
        )
        expect(after.values.norm() < before.values.norm(), f"{after.name} came no nearer to the minimum.")


def follows_the_learning_rate(builder: OptimizerBuilder, lab: Lab) -> None:
    """Each step has the learning rate that it is given."""
    fast, slow = (_Descent(builder, lab).run(1).run(2, lr=lr).values for lr in (0.05, 0.005))
    for name in fast:
        expect(
            not torch.equal(fast[name], slow[name]),
            f"{name} moves as far when the learning rate falls, so no schedule would act. Use the `lr` that each "
            "step is given, and not the option of that name.",
        )


def divides_and_skips(builder: OptimizerBuilder, lab: Lab) -> None:
    """It divides gradients by the divisor, and a skipped step changes nothing."""
    expected = _Descent(builder, lab).run(3)
    expect(
        _Descent(builder, lab).run(3, scale=1024.0).agrees_with(expected),
        "The loss scale changed the update or the state. Divide each gradient by `divisor` before anything else.",
    )
    expect(
        _Descent(builder, lab).run(1).run(1, skip=True).run(2).agrees_with(expected),
        "A skipped step left a trace. Its gradients may be NaN, and even step counts and weight decay must wait.",
    )


def resumes_from_its_state(builder: OptimizerBuilder, lab: Lab) -> None:
    """All that it remembers is in `state`, from the start, in shapes that a checkpoint can hold."""
    before, after = _Descent(builder, lab).run(3), _Descent(builder, lab)
    expect(
        before.tensors().keys() == after.tensors().keys(), "Some state appears only after a step. Create it in build."
    )
    for name, tensor in after.tensors().items():
        shape, _ = _WEIGHTS[name.partition(":")[0]]
        expect(tensor.shape in ((), shape), f"{name} is neither 0-dim nor like its weight.")
        tensor.copy_(before.tensors()[name])
    expect(after.run(2).agrees_with(before.run(2)), "Resumed, it takes other steps. Keep step counts in `state` too.")


def updates_shards_as_it_does_whole_weights(builder: OptimizerBuilder, lab: Lab) -> None:
    """On two ranks, with uneven, empty and replicated shards, it gives one process's weights and state."""
    lab.on_ranks(2, _compare_shards, builder, _Descent(builder, lab).run(3).tensors())


def _compare_shards(builder: OptimizerBuilder, expected: dict[str, Tensor], lab: Lab) -> None:
    shards = {whole.name: _Shard.of(whole) for whole in _wholes()}
    try:
        found = _Descent(builder, lab, list(shards.values())).run(3).tensors()
    except (RuntimeError, IndexError, ZeroDivisionError) as error:
        raise Violation(
            f"On shards it raised {type(error).__name__}: {error}. A shard has the shape of Weight.values, which may "
            "have no elements. Weight.shape is that of the whole."
        ) from error
    for name, whole in expected.items():
        shard = shards[name.partition(":")[0]]
        expect(
            not shard.values.numel() or relative_error(found[name], shard.part(whole) if whole.ndim else whole) < 1e-4,
            f"On shards, {name} differs from one process's, so the mesh would change the run. Take a norm, a mean or "
            "a matmul of the whole tensor, with Weight.gather and Weight.scatter, and sizes from Weight.shape.",
        )


class _Shard(Weight):
    @classmethod
    def of(cls, whole: Weight) -> "_Shard":
        rank, (shape, axis) = dist.get_rank(), _WEIGHTS[whole.name]
        if axis is None:
            return cls(whole.name, shape, whole.values, whole.offset, owned=rank == 0)
        parts = whole.values.tensor_split(2, dim=axis)
        offset = tuple(rank * size if n == axis else 0 for n, size in enumerate(parts[0].shape))
        return cls(whole.name, shape, parts[rank].contiguous(), offset)

    @property
    def holders(self) -> int:
        return 2

    def gather(self, shard: Tensor, holder: int) -> Tensor | None:
        whole = shard.new_zeros(self.shape)
        self.part(whole).add_(shard * self.owned)
        whole = sum_over_ranks(whole)
        return whole if holder == dist.get_rank() else None

    def scatter(self, whole: Tensor | None, shard: Tensor, holder: int) -> None:
        sent = shard.new_empty(self.shape) if whole is None else whole.to(shard.dtype).contiguous()
        dist.broadcast(sent, holder)
        shard.copy_(self.part(sent))


def _wholes() -> list[Weight]:
    return [
        Weight(name, shape, noise(*shape, seed=seed), (0,) * len(shape))
        for seed, (name, (shape, _)) in enumerate(_WEIGHTS.items())
    ]


CHECKS = (
    descends,
    follows_the_learning_rate,
    divides_and_skips,
    resumes_from_its_state,
    updates_shards_as_it_does_whole_weights,
)
