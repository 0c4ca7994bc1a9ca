"""Checks of a mesh builder, on real processes."""

import math
import pickle
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from turnout.base.collective import sum_over_ranks
from turnout.base.errors import UserError
from turnout.base.hardware import World, find_device
from turnout.contracts.mesh import Objective
from turnout.contracts.mixin import Mixin
from turnout.contracts.precision import Precision
from turnout.contracts.shape import ModelShape
from turnout.contracts.weight import Weight
from turnout.model.block import BlockBuilder
from turnout.model.initial import distributions, initialize, model_on_meta
from turnout.model.mesh import MeshBuilder
from turnout.registry.discovery import IMPORTED_FILES, import_file
from turnout.registry.kernels import resolve
from turnout.testing.fixtures import (
    SHAPES,
    TOLERANCE,
    Violation,
    expect,
    local_model,
    random_batch,
    reference,
    relative_error,
)
from turnout.testing.ranks import run_ranks

_SAMPLES = 24


def gives_the_run_of_one_process(builder: MeshBuilder) -> None:
    """On several ranks it gives one process's loss and gradients, and each weight has one owner."""
    block, refusals = reference().block.options, []
    for ranks in (2, 3, 4, 6, 8):
        try:
            builder.layout(World(1, ranks), SHAPES[1], block.split(SHAPES[1]))
        except UserError as error:
            refusals.append(error)
        else:
            compare_on_ranks(builder, block, SHAPES, ranks)
            return
    raise Violation(f"It refuses every world of 2 to 8 ranks. For 2 it says: {refusals[0]}")


def compare_on_ranks(mesh: MeshBuilder, block: BlockBuilder, shapes: Sequence[ModelShape], ranks: int) -> None:
    # A plugin that was loaded from a file cannot be imported by name, so the ranks load it before unpickling.
    run_ranks(ranks, _compare_all, list(IMPORTED_FILES), pickle.dumps((mesh, block)), shapes)


def _compare_all(files: Sequence[Path], components: bytes, shapes: Sequence[ModelShape]) -> None:
    for file in files:
        import_file(file)
    for shape in shapes:
        _compare(*pickle.loads(components), shape=shape)


def _compare(builder: MeshBuilder, block: BlockBuilder, *, shape: ModelShape) -> None:
    """One rank's part: a step on the mesh, beside the same step in this process alone."""
    device, precision, world = find_device("cpu"), Precision(), World(1, dist.get_world_size(), dist.get_rank())
    block = resolve("block", block, device, precision)
    layout = builder.layout(world, shape, block.split(shape))
    mesh = builder.build(layout, device, precision)
    attention = mesh.wrap_attention(block.attention_backend())
    gpt = model_on_meta(shape, precision, block, attention, reference().loss.options, device.torch)
    initial = distributions(gpt)
    mesh.split(gpt, block.split(shape))
    model = mesh.shard(gpt)
    for weight in model.weights:
        initialize(weight, initial[weight.name], seed=0)

    batch = random_batch(shape, _SAMPLES)
    objective = Objective(Mixin(torch.float32), torch.tensor(float(batch.labels.numel())))
    mine = batch.map(lambda rows: rows.chunk(layout.data.size)[layout.data.rank])
    share, grads = model.forward_backward(mine.split(math.ceil(len(mine) / 2)), objective)
    loss, evaluated = sum_over_ranks(torch.stack([share, model.forward([mine])]))

    alone = local_model(shape, block)
    expected_loss, expected_grads = alone.forward_backward([batch], objective)
    _check_owners(model.weights, alone.weights)
    expected = {weight.name: grad for weight, grad in zip(alone.weights, expected_grads, strict=True)}
    for weight, grad in zip(model.weights, grads, strict=True):
        _check_gradient(weight, grad, expected[weight.name])
    for found in (loss, evaluated):
        expect(
            relative_error(found, expected_loss) < TOLERANCE,
            f"The ranks' loss shares add up to {found:.4f}, where one process has {expected_loss:.4f}.",
        )


def _check_owners(shards: Sequence[Weight], wholes: Sequence[Weight]) -> None:
    owners = {whole.name: torch.zeros(whole.shape) for whole in wholes}
    for shard in shards:
        shard.part(owners[shard.name]).add_(shard.owned)
    counts = {name: sum_over_ranks(count) for name, count in owners.items()}
    for name, count in counts.items():
        expect(
            (count == 1).all(),
            f"Elements of {name} have from {count.min():.0f} to {count.max():.0f} owners, so gradient norms and "
            "checkpoints would be wrong. Set Weight.owned on exactly one of the ranks that hold a shard.",
        )


def _check_gradient(weight: Weight, grad: Tensor, whole: Tensor) -> None:
    error = relative_error(grad, weight.part(whole), floor=max(float(whole.norm()), 1e-6))
    expect(
        error < TOLERANCE,
        f"The gradient of {weight.name} is {error:.1e} away from one process's. The mesh must reduce gradients, "
        "as a sum over every rank that saw other tokens, and not as a mean.",
    )


CHECKS = (gives_the_run_of_one_process,)
