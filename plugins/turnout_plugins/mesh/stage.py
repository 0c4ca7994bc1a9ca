"""A run of layers under FSDP: the whole model, or one stage of a pipeline."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from turnout.api import Batch, Context, Layout, Objective, Output, expert_parameters, experts_in
from turnout_plugins.mesh.direct import DirectAllGather, DirectReduceScatter
from turnout_plugins.mesh.eight_bit import gather_in_8_bits
from turnout_plugins.mesh.features import WholeFeatures
from turnout_plugins.mesh.groups import Meshes


@dataclass(frozen=True, eq=False)
class Pass:
    """One call's work."""

    batches: Sequence[Batch]
    objective: Objective | None
    """None where there is no backward pass."""
    loss: Tensor
    """This rank's share of the loss sum, which the last stage adds to."""


class _OwnExperts(nn.Module):
    """A block's `Experts` as an FSDP unit on a mesh of its own. It is gathered around the whole block."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x: Tensor, context: Context, run: Callable[..., Tensor | Output]) -> Tensor | Output:
        return run(x, context)


class _Block(nn.Module):
    """A block as FSDP sees it. Any hooks of FSDP's sit here, outside what is compiled or recomputed."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        dealt = [layer for layer in experts_in(block) if layer.exchange is not None]
        self.block, self.experts = block, _OwnExperts(dealt) if dealt else None

    def forward(self, x: Tensor, context: Context) -> Tensor | Output:
        return self._run(x, context) if self.experts is None else self.experts(x, context, self._run)

    def _run(self, x: Tensor, context: Context) -> Tensor | Output:
        if x.requires_grad:
            x.register_hook(self._complete_gradients)
        out: Tensor | Output = self.block(x, context)
        return out

    def _complete_gradients(self, _: Tensor) -> None:
        """FSDP reduces only the gradients that exist, so ranks that used different parameters would mix them up."""
        for parameter in self.block.parameters():
            if parameter.grad is None and parameter.requires_grad:
                parameter.grad = torch.zeros_like(parameter)


class Layers(nn.Module):
    """Consecutive blocks, with the embedding if they are the model's first, and the loss if they are its last."""

    def __init__(self, features: WholeFeatures, layers: range) -> None:
        super().__init__()
        model, self.features = features.model, features
        self.first, self.last = layers.start == 0, layers.stop == model.shape.n_layers
        ends: list[nn.Module | None] = [model.tokens, model.positions] if self.first else []
        ends += [model.norm, model.output or model.tokens] if self.last else []
        # Held here so that FSDP finds their parameters. The model's own methods call them.
        self.ends = nn.ModuleList(dict.fromkeys(filter(None, ends)))
        self.blocks = nn.ModuleList(_Block(model.blocks[str(layer)]) for layer in layers)

    def forward(self, carried: Tensor | None, batch: Batch, grad: Tensor | None) -> Tensor:
        """From what the stage before carried here, or None at the start, to what goes on, or the loss sum at the end.

        That is the residual stream, with the embedding's output beside it if the blocks read that.
        """
        model, context = self.features.model, self.features.context(batch)
        if carried is None:
            x = embedding = model.embed(batch.tokens, context)
        else:
            x, embedding = carried.chunk(2, dim=-1) if model.reads_embedding else (carried, carried)
        x = model.transform(x, model.with_embedding(context, embedding), self.blocks, grad)
        if self.last:
            return self.features.score(x, batch.labels, context, grad)
        return torch.cat([x, embedding], dim=-1) if model.reads_embedding else x


def _units(layers: Layers, layout: Layout) -> Iterator[tuple[nn.Module, str]]:
    """What is gathered together, the inner ones first, and the mesh over which each is sharded."""
    for block in layers.blocks:
        if isinstance(block.experts, _OwnExperts):
            yield block.experts, "ep_shard"
        if not layout.gathers_at_once:
            yield block, "dp_shard_cp"
    yield layers, "dp_shard_cp"


class Stage(nn.Module):
    """Runs micro-batches through sharded layers, and decides when their weights and gradients travel.

    It is not itself an FSDP module, or the pipeline schedules would take that decision, and always gather everything.
    """

    def __init__(self, layers: Layers, meshes: Meshes, device: torch.device, layout: Layout) -> None:
        super().__init__()
        precision = layers.features.model.precision
        self.layers, self._keep_gathered = layers, layout.keeps_gathered
        # Gradients that wait are added up in the reduction's dtype, and only fp32 does that without loss.
        self._may_wait = precision.reduction == torch.float32
        policy = MixedPrecisionPolicy(precision.parameter, precision.reduction, cast_forward_inputs=False)
        by_axis = {axis: meshes.for_fsdp(axis) for axis in ("dp_shard_cp", "ep_shard") if axis in meshes}
        self._units: list[FSDPModule] = []
        for module, axis in _units(layers, layout):
            # Each gets memory just before it is sharded, so no more than one is ever whole.
            layers.features.allocate(module, device)
            reshard = not layout.keeps_gathered and module is not layers
            stacks = {module.get_parameter(name) for name in expert_parameters(module)}
            unit = fully_shard(
                module,
                mesh=by_axis[axis],
                mp_policy=policy,
                reshard_after_forward=reshard,
                shard_placement_fn={stack: Shard(layout.storage_axis(stack.shape)) for stack in stacks}.get,
                ignored_params={stack for stack in stacks if isinstance(stack, DTensor)},
            )
            # The objective is already divided by the global count of tokens. gloo has no sum with a factor.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            if device.type == "cpu":
                unit.set_custom_all_gather(cast(Any, DirectAllGather()))
                unit.set_custom_reduce_scatter(cast(Any, DirectReduceScatter()))
            self._units.append(unit)
        gather_in_8_bits(layers, layout, precision.compute)

    def forward(self, x: Tensor | None = None, *, index: Tensor, work: Pass) -> Tensor:
        """The residual stream after one of the micro-batches, or at the model's end the value to differentiate."""
        number, objective = int(index), work.objective
        out: Tensor = self.layers(x, work.batches[number], objective.grad if objective else None)
        if self.layers.last:
            work.loss.add_(out.detach())
        if objective is None:
            return out
        if not out.requires_grad:  # All that came before is frozen, and the schedule still sends a gradient back.
            out.requires_grad_()
        if self.layers.last:
            out = objective(out)
        else:
            out.register_hook(partial(objective.mixin.pre_backward_by_grad, out.detach()))
        out.register_hook(lambda _: self._before_backward(final=number == len(work.batches) - 1))
        return out

    def release(self) -> None:
        """Drop the gathered weights, which would otherwise outlive the next update."""
        for unit in self._units:
            unit.reshard()

    def _before_backward(self, *, final: bool) -> None:
        """Gradients wait for the last micro-batch where they may. A unit that is freed must reduce its own at once."""
        reduce, freed = final or not self._may_wait, not self._keep_gathered
        self._units[-1].set_is_last_backward(final)
        for unit in self._units:
            unit.set_reshard_after_backward(final or freed, recurse=False)
            unit.set_requires_gradient_sync(reduce or freed, recurse=False)
            unit.set_requires_all_reduce(reduce, recurse=False)
