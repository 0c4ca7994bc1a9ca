"""A model on several ranks: how it is laid out, and what a pass over it adds to FSDP's own work."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from turnout.api import (
    GPT,
    AttentionBackend,
    Batch,
    Device,
    Layout,
    Mesh,
    Objective,
    ShardedModel,
    Split,
    UserError,
    expert_parameters,
)
from turnout_plugins.mesh.axes import Axes
from turnout_plugins.mesh.context import ContextParallelAttention
from turnout_plugins.mesh.direct import transfer
from turnout_plugins.mesh.exchange import AllGather, Ring
from turnout_plugins.mesh.features import SplitFeatures, WholeFeatures
from turnout_plugins.mesh.groups import Meshes
from turnout_plugins.mesh.pipeline import Pipeline, run_in_turn
from turnout_plugins.mesh.stage import Layers, Pass, Stage
from turnout_plugins.mesh.tokens import own_tokens
from turnout_plugins.mesh.weights import Copies, Cut, SpreadWeight

_TIED = "tokens.weight"


class DistributedMesh(Mesh):
    """Any layout on a live process group, even one of a single rank."""

    def __init__(self, cp_rotate: str, layout: Layout, device: Device) -> None:
        self._cp_rotate, self.layout, self.device = cp_rotate, layout, device.torch
        self.axes = Axes(*(layout.axes[axis] for axis in Axes._fields))
        self.meshes = Meshes(self.axes, device.type, layout.expert_shards)
        self.attention: ContextParallelAttention | None = None
        self._features: WholeFeatures | None = None

    def wrap_attention(self, backend: AttentionBackend) -> AttentionBackend:
        if self.axes.cp == 1:
            return backend
        exchange = {"allgather": AllGather, "ring": Ring}[self._cp_rotate]
        self.attention = ContextParallelAttention(backend, exchange(self.meshes["cp"].get_group()))
        return self.attention

    def split(self, model: GPT, split: Split | None) -> None:
        if split is not None and self.axes.tp > 1:
            self._features = SplitFeatures(model, split, self.meshes)

    def shard(self, model: GPT) -> ShardedModel:
        _check_parameters(model)
        return DistributedModel(self, self._features or WholeFeatures(model, self.meshes))


def _check_parameters(model: GPT) -> None:
    """Refuse what FSDP cannot shard, on all ranks alike."""
    holders: dict[nn.Parameter, str] = {}
    for layer, block in model.blocks.items():
        for name, parameter in block.named_parameters():
            if parameter.ndim == 0:
                raise UserError(f"block: FSDP cannot shard {name}, which has no axes. Give it the shape (1,).")
            if holders.setdefault(parameter, layer) != layer:
                raise UserError(
                    f"block: layers {holders[parameter]} and {layer} share {name}, and FSDP gathers one layer at a "
                    "time. Give each layer its own parameters, or train on one rank."
                )


class DistributedModel(ShardedModel):
    """This rank's stages. Layers that other ranks run stay on the meta device."""

    def __init__(self, mesh: DistributedMesh, features: WholeFeatures) -> None:
        self._mesh, self._features = mesh, features
        model, meshes, axes = features.model, mesh.meshes, mesh.axes
        whole, self._stacked = dict(model.named_parameters()), expert_parameters(model)
        self._stages = [
            Stage(Layers(features, layers), meshes, mesh.device, mesh.layout)
            for layers in mesh.layout.layers(model.shape.n_layers, meshes["pp"].get_local_rank())
        ]
        held = {name: parameter for name, parameter in model.named_parameters() if not parameter.is_meta}
        self._parameters = list(held.values())
        self.weights = [self._weight(name, whole[name], parameter) for name, parameter in held.items()]
        learning = [(n, name) for n, name in enumerate(held) if whole[name].requires_grad]
        self._uncut = [n for n, name in learning if axes.tp > 1 and whole[name] not in features.cuts]
        self._tied = [n for n, name in learning if axes.pp > 1 and model.shape.tie_embeddings and name == _TIED]

        self._schedule: Callable[[Pass], None] = partial(run_in_turn, self._stages[0])
        if axes.pp > 1:
            self._schedule = Pipeline(self._stages, meshes["pp"].get_group(), mesh.device, mesh.layout)

    def forward_backward(self, batches: Sequence[Batch], objective: Objective) -> tuple[Tensor, list[Tensor]]:
        loss, grads = self._run(batches, objective), []
        for weight, parameter in zip(self.weights, self._parameters, strict=True):
            unused = weight.values.shape if weight.trainable else 0
            grads.append(weight.values.new_zeros(unused) if parameter.grad is None else _local(parameter.grad))
            parameter.grad = None
        # FSDP has summed over the ranks with other samples or chunks. Two sums are left.
        if self._uncut:
            self._sum_over_rows([grads[n] for n in self._uncut])
        for n in self._tied:
            self._sum_over_pipeline_ends(grads[n])
        return loss, grads

    @torch.no_grad()
    def forward(self, batches: Sequence[Batch]) -> Tensor:
        loss = self._run(batches, None)
        for stage in self._stages:
            stage.release()
        return loss

    def _run(self, batches: Sequence[Batch], objective: Objective | None) -> Tensor:
        mesh = self._mesh
        self._features.model.train(objective is not None)
        place = (mesh.axes.cp, mesh.meshes["cp"].get_local_rank(), mesh.axes.tp)
        work = Pass([own_tokens(batch, *place) for batch in batches], objective, torch.zeros((), device=mesh.device))
        self._schedule(work)
        if mesh.attention is not None and not mesh.attention.used:
            raise UserError(
                "block: under mesh.cp a rank reaches the other ranks' tokens only through the attention function that "
                "`build` is given, and this block never calls it. Call it, or set mesh.cp=1."
            )
        return work.loss

    def _sum_over_rows(self, grads: Sequence[Tensor]) -> None:
        """Each tensor-parallel rank has applied the uncut parameters to its own rows of the stream."""
        flat = torch.cat([grad.flatten() for grad in grads]).to(self._features.model.precision.reduction)
        dist.all_reduce(flat, group=self._mesh.meshes["tp"].get_group())
        for grad, total in zip(grads, flat.split([grad.numel() for grad in grads]), strict=True):
            grad.copy_(total.view_as(grad))

    def _sum_over_pipeline_ends(self, grad: Tensor) -> None:
        """Both add the same two numbers, so their copies of a tied embedding stay equal to the bit."""
        group = self._mesh.meshes["pp"].get_group()
        own, peer = grad.to(self._features.model.precision.reduction), group.size() - 1 - group.rank()
        if own.numel():
            other = torch.empty_like(own)
            transfer({peer: own}, {peer: other}, group)()
            torch.add(own, other, out=grad)

    def _weight(self, name: str, whole: nn.Parameter, sharded: nn.Parameter) -> SpreadWeight:
        meshes = self._mesh.meshes
        features = self._features.cuts.get(whole) or Copies(meshes["tp"])
        if (dealt := self._features.dealt.get(whole)) is None:
            stored = [Cut.like_fsdp(sharded, meshes["dp_shard_cp"])]
        else:
            stored = [Cut.like_fsdp(sharded, meshes["ep_shard"]), dealt]
        spreads = [*stored, features, Copies(meshes["dp_replicate"])]
        offset = tuple(sum(spread.start(axis) for spread in spreads) for axis in range(whole.ndim))
        owned = all(spread.owns for spread in spreads) and (name != _TIED or self._stages[0].layers.first)
        # A mesh of one rank has nothing to gather. Should all be such, the first stands for them.
        spreads = [spread for spread in spreads if spread.size > 1] or spreads[:1]
        fields = name, tuple(whole.shape), _local(sharded), offset, owned, whole.requires_grad
        return SpreadWeight(*fields, spreads, stacked=name in self._stacked)


def _local(sharded: Tensor) -> Tensor:
    with torch.no_grad():
        return cast(DTensor, sharded).to_local().detach()
