"""One rank's part of a step on a mesh, beside the same step in this process alone."""

import math
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from turnout.base.collective import from_all_ranks, sum_over_ranks
from turnout.base.hardware import World, find_device
from turnout.contracts.batch import IGNORE, Batch
from turnout.contracts.loss import LossBuilder
from turnout.contracts.mesh import Objective
from turnout.contracts.mixin import Mixin
from turnout.contracts.precision import Precision
from turnout.contracts.shape import ModelShape
from turnout.model.block import BlockBuilder
from turnout.model.initial import model_on_meta
from turnout.model.mesh import MeshBuilder
from turnout.model.tuning import UNTUNED, Tuning
from turnout.testing.fixtures import expect, local_model, random_batch, reference, relative_error, scramble
from turnout.testing.lab import Lab

_SAMPLES = 24
_TOLERANCE = {torch.float32: 5e-5, torch.bfloat16: 0.1}


class Result(NamedTuple):
    sums: dict[str, float]
    """The loss and each named term, over all ranks."""
    grads: dict[str, Tensor]
    """This rank's shards."""


class Trial:
    """Both models have the same weights. Each method that runs them must be called on all ranks."""

    def __init__(
        self,
        mesh: MeshBuilder,
        shape: ModelShape,
        lab: Lab,
        block: BlockBuilder | None = None,
        loss: LossBuilder | None = None,
        precision: Precision | None = None,
        tuning: Tuning = UNTUNED,
    ) -> None:
        device, precision = find_device("cpu"), precision or Precision()
        self.alone = local_model(shape, block, loss, precision, registry=lab.registry, tuning=tuning)
        block = lab.resolve("block", block or reference().block.options, precision)
        loss = lab.resolve("loss", loss or reference().loss.options, precision)
        self.layout = mesh.layout(World(1, dist.get_world_size(), dist.get_rank()), shape, block.split(shape))
        built = mesh.build(self.layout, device, precision)
        attention = built.wrap_attention(block.attention_backend())
        self.gpt = model_on_meta(shape, precision, block, attention, loss, device.torch, tuning=tuning)
        built.split(self.gpt, block.split(shape))
        self.model = built.shard(self.gpt)
        self.batch, self.mixin = random_batch(shape, _SAMPLES), Mixin(precision.compute)
        self.tolerance = _TOLERANCE[precision.compute]
        self.fill(seed=1)

    def fill(self, seed: int) -> None:
        """Write new weights, in place, as an optimizer does."""
        scramble([*self.model.weights, *self.alone.weights], seed)

    def step(self, passes: int = 2) -> Result:
        """Forward and backward on the mesh."""
        share, grads = self.model.forward_backward(self._micro_batches(passes), self._objective())
        shares = from_all_ranks(
            {name: float(value) for name, value in (self.gpt.terms.take() | {"loss": share}).items()}
        )
        sums = {name: sum(each.get(name, 0.0) for each in shares) for each in shares for name in each}
        return Result(sums, {weight.name: grad for weight, grad in zip(self.model.weights, grads, strict=True)})

    def compare(self, advice: str) -> None:
        """Raise a `Violation` that ends with the advice, unless an evaluation and a step equal one process's."""
        evaluated = sum_over_ranks(self.model.forward(self._micro_batches(2)))
        sums, grads = self.step()
        loss, wholes = self.alone.forward_backward([self.batch], self._objective())
        expected = self.alone.model.terms.take() | {"loss": loss, "validation loss": self.alone.forward([self.batch])}
        for name, wanted in expected.items():
            found = (sums | {"validation loss": float(evaluated)}).get(name, 0.0)
            expect(
                math.isclose(found, wanted, rel_tol=self.tolerance, abs_tol=self.tolerance),
                f"The ranks' shares of '{name}' add up to {found:.4f}, where one process has {wanted:.4f}. {advice}",
            )
        by_name = {weight.name: whole for weight, whole in zip(self.alone.weights, wholes, strict=True)}
        # Some true gradients are zero, as that of the keys' bias is, and then only rounding is left to compare.
        least = 1e-2 * max(float(whole.norm()) for whole in wholes)
        for weight in self.model.weights:
            if (whole := by_name[weight.name]).numel():
                error = relative_error(grads[weight.name], weight.part(whole), floor=max(float(whole.norm()), least))
                expect(
                    error < self.tolerance,
                    f"The gradient of {weight.name} is {error:.1e} away from one process's. {advice}",
                )

    def _micro_batches(self, passes: int) -> list[Batch]:
        data = self.layout.data
        mine = self.batch.map(lambda rows: rows.chunk(data.size)[data.rank])
        return mine.split(math.ceil(len(mine) / self.layout.passes(passes)))

    def _objective(self) -> Objective:
        return Objective(self.mixin, (self.batch.labels != IGNORE).sum().float())
