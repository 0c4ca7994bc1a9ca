"""What each piece of a model allocates on one rank, found by running it on tensors that have no memory.

The pieces are the embedding, one block of each kind, the loss, and the optimizer's step. So any plugin is sized by
its own code, and a model of any depth takes the same time.
"""

import weakref
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from turnout.base import internals
from turnout.commands.check.share import Share
from turnout.contracts.batch import Batch
from turnout.contracts.block import on_tensor
from turnout.contracts.weight import Weight
from turnout.model.experts import Compute, experts_in
from turnout.model.gpt import GPT
from turnout.model.initial import give_memory, model_on_meta
from turnout.training.assembly import recomputed
from turnout.training.plan import Plan


@dataclass(frozen=True)
class Phase:
    """Bytes, counted from the start of a stretch of work."""

    rise: int
    """At its highest."""
    change: int
    """At its end."""


@dataclass(frozen=True)
class Cost:
    forward: Phase
    backward: Phase
    """It includes the gradients of the piece's parameters."""


@dataclass(frozen=True)
class Costs:
    """For one micro-batch."""

    embedding: Cost
    blocks: list[Cost]
    """For each layer."""
    loss: Cost


class _Meter(internals.OperatorMode):
    """Counts the bytes of the storages that operators return, for as long as they live."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._start = self._live = self._peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is internals.unique:
            # The size depends on values that are not there. All may be different.
            result = args[0].flatten().clone(), torch.empty_like(args[0]), args[0].new_empty(0)
        else:
            result = func(*args, **kwargs or {})
        for tensor in internals.tree_leaves(result):
            if isinstance(tensor, Tensor) and (storage := tensor.untyped_storage()) not in self._seen:
                self._seen.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, count: int) -> None:
        self._live += count
        self._peak = max(self._peak, self._live)

    def phase(self) -> Phase:
        """What happened since the last call."""
        phase = Phase(self._peak - self._start, self._live - self._start)
        self._start = self._peak = self._live
        return phase


def model_to_trace(plan: Plan) -> tuple[GPT, AbstractContextManager[Any]]:
    """The model on the meta device, and the mode to trace it in, whose tensors are on the CPU for any target."""
    block, mode = plan.block, internals.FakeTensorMode(allow_non_fake_inputs=True)
    arguments = plan.shape, plan.precision, block, block.attention_backend(), plan.loss, torch.device("cpu")
    build = partial(model_on_meta, *arguments, tuning=plan.tuning)
    # Otherwise each parameter is allocated for a moment, and one may be larger than this machine's memory.
    with suppress(RuntimeError), mode:
        return build(), mode
    # Some blocks read the values of their buffers while they are built.
    return build(), mode


def trace_model(plan: Plan, model: GPT, share: Share) -> Costs:
    """Run a model that is on the meta device as one rank would. The model is of no use afterwards."""
    kinds = [
        tuple((name, p.shape, p.requires_grad) for name, p in block.named_parameters())
        for block in model.blocks.values()
    ]
    samples = dict(zip(kinds, model.blocks.values(), strict=True))
    with _Meter() as meter, torch.enable_grad():
        give_memory(
            model, lambda name, _: torch.empty(share.shapes[name], dtype=_dtype_in_use(plan, share.dtypes[name]))
        )
        for parameter in model.parameters():
            parameter.grad_dtype = share.gradient
        if (split := plan.block.split(plan.shape)) and share.ways > 1:
            for branch in (block.get_submodule(name) for block in samples.values() for name in split.branches):
                _see_whole_sequence(branch, share.ways, plan.precision.compute)
        for layer in experts_in(model) if plan.layout.expert_shards > 1 else ():
            layer.exchange = _even_exchange
        phases = _forward_backward(plan, model, list(samples.values()), share, meter)
    embedding, *blocks, loss = (Cost(phases[index], phases[-1 - index]) for index in range(len(phases) // 2))
    by_kind = dict(zip(samples, blocks, strict=True))
    return Costs(embedding, [by_kind[kind] for kind in kinds], loss)


def _dtype_in_use(plan: Plan, stored: torch.dtype) -> torch.dtype:
    """One process uses a narrow frozen weight as it is stored, where FSDP would gather it in the policy's dtype."""
    return stored if plan.world.size == 1 and stored != torch.float32 else plan.precision.parameter


def _fake_parameter(like: Tensor, share: Share) -> nn.Parameter:
    fake = nn.Parameter(torch.empty(like.shape, dtype=like.dtype), like.requires_grad)
    fake.grad_dtype = share.gradient
    return fake


def _see_whole_sequence(branch: nn.Module, ways: int, dtype: torch.dtype) -> None:
    """Stand in for tensor parallelism's gather before a branch, and its sum and scatter after."""
    branch.register_forward_pre_hook(lambda _, args: (args[0].to(dtype).repeat(1, ways, 1), *args[1:]))
    branch.register_forward_hook(lambda _, args, out: on_tensor(out, lambda x: x.unflatten(1, (ways, -1)).sum(1)))


def _even_exchange(rows: Tensor, ends: Tensor, compute: Compute) -> Tensor:
    """Stand in for expert parallelism under an even load, where a rank receives as many rows as it sends."""
    return compute(rows.clone(), ends.new_zeros(len(rows))).clone()


def _forward_backward(plan: Plan, model: GPT, blocks: Sequence[nn.Module], share: Share, meter: _Meter) -> list[Phase]:
    """The phases of each piece's forward pass, and then those of the backward pass as they come."""
    windows = torch.zeros(share.samples, share.length + 1, dtype=torch.int64)
    starts = windows[:, 1:].clone() if plan.data.masked else None
    batch = Batch.from_windows(windows, starts, windows[:, 0].clone() if plan.needs_dropout_keys else None)
    context = replace(model.context(batch), stream_positions=batch.positions[:, : share.rows].contiguous())
    # Untied here: autograd adds a tied table's two gradients in place, but not those of fake tensors.
    projection = _fake_parameter(model.projection, share)
    if plan.world.size == 1:
        model.add_rows_in_place(plan.device.type)
    if model.tokens.in_place and plan.shape.tie_embeddings:  # Its rows go to the gradient that the loss has left.
        model.tokens.weight.grad = torch.empty(model.tokens.weight.shape)
    phases: list[Phase] = []

    def ends_a_piece(x: Tensor) -> Tensor:
        phases.append(meter.phase())
        x.requires_grad_().register_hook(lambda _: phases.append(meter.phase()))
        return x

    meter.phase()
    x = ends_a_piece(model.embed(batch.tokens[:, : share.rows], context))
    context = model.with_embedding(context, x)
    for block in blocks:
        if plan.recipe.settings.train.activation_checkpointing:
            block.forward = partial(recomputed, block.forward)
        x = ends_a_piece(model.transform(x, context, [block]))
    normed, head = model.norm(x), model.head(projection)
    if share.ways > 1:
        normed, head = normed.to(plan.precision.compute).repeat(1, share.ways, 1), replace(head, merge=torch.clone)
    loss = model.score(normed, head, batch.labels, context, torch.ones(()))
    del x, context, normed, head
    phases.append(meter.phase())
    loss.backward()
    return [*phases, meter.phase()]


@dataclass(frozen=True, eq=False)
class _FakeWeight(Weight):
    """A weight as the first of its holders sees it."""

    ranks: int = 1

    @property
    def holders(self) -> int:
        return self.ranks

    def gather(self, shard: Tensor, holder: int) -> Tensor | None:
        return shard if self.ranks == 1 else None if holder else shard.new_empty(self.shape)

    def scatter(self, whole: Tensor | None, shard: Tensor, holder: int) -> None:
        pass


def trace_optimizer(plan: Plan, share: Share, names: Iterable[str]) -> tuple[int, int]:
    """The bytes of the optimizer's state for this rank's shards of some parameters, and those that a step borrows."""
    with _Meter() as meter:
        shards = {name: torch.empty(share.shard(name)) for name in names if name not in share.frozen}
        ranks = plan.world.size // plan.layout.stages
        weights = [
            _FakeWeight(key, share.whole[key], shard, (0,) * shard.ndim, stacked=key in share.stacked, ranks=ranks)
            for key, shard in shards.items()
        ]
        grads = [torch.empty_like(shard) for shard in shards.values()]
        meter.phase()
        optimizer = plan.optimizer.build(weights, plan.precision)
        state = meter.phase().change
        optimizer.step(grads, 1.0, torch.tensor(1.0), torch.tensor(False))
        return state, meter.phase().rise
