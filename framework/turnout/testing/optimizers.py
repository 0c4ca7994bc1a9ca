"""Checks of an optimizer."""

import torch
from torch import Tensor

from turnout.base.hardware import find_device
from turnout.contracts.optimizer import OptimizerBuilder
from turnout.contracts.precision import Precision
from turnout.contracts.weight import Weight
from turnout.registry.kernels import resolve
from turnout.testing.fixtures import TOLERANCE, expect, relative_error

_SHAPES = {"tokens.weight": (11, 8), "blocks.0.up.weight": (16, 8), "blocks.0.up.bias": (16,)}


class _Descent:
    """An optimizer on half the squared length of its weights, whose gradient is the weights themselves."""

    def __init__(self, builder: OptimizerBuilder) -> None:
        generator = torch.Generator().manual_seed(0)
        self.weights = [
            Weight(name, shape, torch.randn(shape, generator=generator), (0,) * len(shape))
            for name, shape in _SHAPES.items()
        ]
        self.optimizer = resolve("optimizer", builder, find_device("cpu"), Precision()).build(self.weights, Precision())

    def run(self, steps: int, *, scale: float = 1.0, skip: bool = False) -> "_Descent":
        for _ in range(steps):
            grads = [weight.values * (torch.nan if skip else scale) for weight in self.weights]
            self.optimizer.step(grads, 0.05, torch.tensor(scale), torch.tensor(skip))
        return self

    def tensors(self) -> dict[str, Tensor]:
        state = self.optimizer.state
        kept = {f"{name}:{key}": tensor for name, entries in state.items() for key, tensor in entries.items()}
        return {weight.name: weight.values for weight in self.weights} | kept

    def agrees_with(self, other: "_Descent") -> bool:
        return all(relative_error(tensor, other.tensors()[name]) < TOLERANCE for name, tensor in self.tensors().items())


def descends(builder: OptimizerBuilder) -> None:
    """It moves every weight against its gradient."""
    for before, after in zip(_Descent(builder).weights, _Descent(builder).run(5).weights, strict=True):
        expect(after.values.norm() < before.values.norm(), f"{after.name} came no nearer to the minimum.")


def divides_and_skips(builder: OptimizerBuilder) -> None:
    """It divides gradients by the divisor, and a skipped step changes nothing."""
    expected = _Descent(builder).run(3)
    expect(
        _Descent(builder).run(3, scale=1024.0).agrees_with(expected), "The loss scale changed the update or the state."
    )
    expect(_Descent(builder).run(1).run(1, skip=True).run(2).agrees_with(expected), "A skipped step left a trace.")


def resumes_from_its_state(builder: OptimizerBuilder) -> None:
    """All that it remembers is in `state`, from the start, in shapes that a checkpoint can hold."""
    before, after = _Descent(builder).run(3), _Descent(builder)
    expect(
        before.tensors().keys() == after.tensors().keys(), "Some state appears only after a step. Create it in build."
    )
    for name, tensor in after.tensors().items():
        expect(tensor.shape in ((), _SHAPES[name.partition(":")[0]]), f"{name} is neither 0-dim nor like its weight.")
        tensor.copy_(before.tensors()[name])
    expect(after.run(2).agrees_with(before.run(2)), "Resumed, it takes other steps. Keep step counts in `state` too.")


CHECKS = (descends, divides_and_skips, resumes_from_its_state)
