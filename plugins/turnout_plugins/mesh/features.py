"""Tensor parallelism. DTensors carry activations between ranks; modules and kernels see only plain local tensors."""

from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from turnout.api import (
    GPT,
    Batch,
    Context,
    InputDropout,
    Linear,
    Split,
    UserError,
    cut_axes,
    give_memory,
    on_tensor,
    portion,
)
from turnout_plugins.mesh.experts import deal_experts
from turnout_plugins.mesh.groups import Meshes
from turnout_plugins.mesh.weights import Cut

_SEQUENCE = 1


def _gather(part: Tensor, mesh: DeviceMesh, dim: int) -> Tensor:
    """All ranks' parts, joined. Each rank goes on to compute something different, so the gradients are summed."""
    spread = DTensor.from_local(part, mesh, [Shard(dim)], run_check=False)
    whole: Tensor = spread.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])
    return whole


def _sum_and_scatter(term: Tensor, mesh: DeviceMesh) -> Tensor:
    """This rank's rows of the sum of all ranks' (batch, length, d_model) terms."""
    terms = DTensor.from_local(term, mesh, [Partial()], run_check=False)
    rows: Tensor = terms.redistribute(placements=[Shard(_SEQUENCE)]).to_local()
    return rows


def _total(term: Tensor, mesh: DeviceMesh) -> Tensor:
    """The sum of all ranks' terms, on each."""
    return _gather(term[None], mesh, 0).sum(0)


def _see_whole_sequence(branch: nn.Module, mesh: DeviceMesh, dtype: torch.dtype) -> None:
    """A branch sees the whole sequence, and the residual stream around it one rank's rows."""
    branch.register_forward_pre_hook(lambda _, args: (_gather(args[0].to(dtype), mesh, _SEQUENCE), *args[1:]))
    branch.register_forward_hook(lambda _, args, out: on_tensor(out, lambda term: _sum_and_scatter(term, mesh)))


def _hold_some_ids(embedding: nn.Module, mesh: DeviceMesh, own: range) -> None:
    """An embedding that holds only some ids gives zeros for the others, so the sum over ranks is the whole lookup."""
    lookup = embedding.forward

    def forward(ids: Tensor) -> Tensor:
        held = ids.clamp(own.start, own.stop - 1)
        return _sum_and_scatter(lookup(held - own.start) * (held == ids)[..., None], mesh)

    embedding.forward = forward


class WholeFeatures:
    """The parts of a pass that depend on how features are divided, for a model in which they are not."""

    def __init__(self, model: GPT, meshes: Meshes) -> None:
        self.model, self._chunks = model, meshes["cp"]
        self.cuts: dict[nn.Parameter, Cut] = {}
        """How each divided parameter is cut, keyed by the whole one on the meta device."""
        self.dealt = deal_experts(model, meshes["ep"]) if "ep" in meshes else {}
        """The same for those of which a rank has only some experts."""

    def allocate(self, module: nn.Module, device: torch.device) -> None:
        """Replace a module's meta parameters with uninitialized ones that hold this rank's features."""

        def own_part(_: str, meta: nn.Parameter) -> Tensor:
            part: Tensor = meta
            for cut in filter(None, (self.cuts.get(meta), self.dealt.get(meta))):
                part = cut.part(part)
            return torch.empty(part.shape, dtype=meta.dtype, device=device)

        give_memory(module, own_part)

    def context(self, batch: Batch) -> Context:
        context = self.model.context(batch)
        return context if self._chunks.size() == 1 else replace(context, sum_tokens=self._sum_chunks)

    def _sum_chunks(self, term: Tensor) -> Tensor:
        return _total(term, self._chunks)

    def score(self, x: Tensor, labels: Tensor, context: Context, grad: Tensor | None) -> Tensor:
        """This rank's share of the loss sum, from the last block's output."""
        return self.model.score(self.model.norm(x), self.model.head(self.model.projection), labels, context, grad)


class SplitFeatures(WholeFeatures):
    """Divides the branches and the vocabulary by features, and everything between them by rows."""

    def __init__(self, model: GPT, split: Split, meshes: Meshes) -> None:
        super().__init__(model, meshes)
        mesh = meshes["tp"]
        self._mesh, self._size, self._rank = mesh, mesh.size(), mesh.get_local_rank()
        self._ids = portion(model.shape.vocab_size, self._size, self._rank)
        embeddings = [embedding.weight for embedding in (model.tokens, model.output) if embedding is not None]
        self.cuts = {weight: Cut.evenly(mesh, 0, len(weight)) for weight in embeddings}
        _hold_some_ids(model.tokens, mesh, self._ids)
        self._check(list(model.blocks.values()), split)
        for block in model.blocks.values():
            for name, axis in cut_axes(block, split).items():
                parameter = block.get_parameter(name)
                self.cuts[parameter] = Cut.evenly(mesh, axis, parameter.shape[axis])
                holder = block.get_submodule(name.rpartition(".")[0])
                if isinstance(holder, Linear) and holder.quantizer is not None:
                    setattr(holder.quantizer, "over_inputs" if axis == 1 else "over_outputs", self._largest)
                if axis == 1 and isinstance(holder, Linear):
                    holder.adds_bias = self._rank == 0
                    for dropout in (module for module in holder.modules() if isinstance(module, InputDropout)):
                        dropout.first_feature = self.cuts[parameter].start(1)
            for branch in split.branches:
                _see_whole_sequence(block.get_submodule(branch), mesh, model.precision.compute)

    def context(self, batch: Batch) -> Context:
        rows = batch.positions.chunk(self._size, _SEQUENCE)[self._rank].contiguous()
        first = self._rank * rows.shape[1]
        return replace(super().context(batch), stream_positions=rows, first_row=first, sum_features=self._sum)

    def score(self, x: Tensor, labels: Tensor, context: Context, grad: Tensor | None) -> Tensor:
        model = self.model
        normed = _gather(model.norm(x).to(model.precision.compute), self._mesh, _SEQUENCE)
        head = replace(model.head(model.projection), first_id=self._ids.start, merge=self._merge)
        return model.score(normed, head, labels, context, grad)

    def _sum(self, term: Tensor) -> Tensor:
        return _total(term, self._mesh)

    def _largest(self, magnitudes: Tensor) -> Tensor:
        dist.all_reduce(magnitudes, dist.ReduceOp.MAX, self._mesh.get_group())
        return magnitudes

    def _merge(self, lse: Tensor) -> Tensor:
        return _gather(lse[None], self._mesh, 0).logsumexp(0)

    def _check(self, blocks: list[nn.Module], split: Split) -> None:
        """A split that does not fit its block would fail in a collective, or silently compute something else."""
        modules = set.intersection(*({name for name, _ in block.named_modules()} for block in blocks))
        shapes = {name: parameter.shape for block in blocks for name, parameter in block.named_parameters()}
        faults = [f"names the branch '{name}', which is no submodule" for name in split.branches if name not in modules]
        for name, axis in split.axes.items():
            if name not in shapes or not 0 <= axis < len(shapes[name]):
                faults.append(f"cuts '{name}' along axis {axis}, and there is no such parameter or axis")
            elif shapes[name][axis] % self._size:
                faults.append(
                    f"cuts '{name}' along an axis of {shapes[name][axis]}, which tp {self._size} does not divide"
                )
        if faults:
            raise UserError(f"block: the Split of {type(blocks[-1]).__name__} {faults[0]}. Mend it, or set mesh.tp=1.")
