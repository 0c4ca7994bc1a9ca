"""The options of the `fsdp` mesh, and the layout that they give on any cluster."""

# FSDP, DTensor and pipelining take seconds to import, which one process and `check` need not wait for.
__lazy_modules__ = ["turnout_plugins.mesh.distributed"]

import math
from itertools import islice
from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from turnout.api import (
    GPT,
    Auto,
    Device,
    Layout,
    LocalModel,
    Mesh,
    MeshBuilder,
    ModelShape,
    Precision,
    ShardedModel,
    Split,
    UserError,
    World,
)
from turnout_plugins.mesh.axes import Axes, nearest_first, obstacle
from turnout_plugins.mesh.distributed import DistributedMesh

_MOST_KEPT = 200_000_000
"""The most weights that `reshard: auto` keeps gathered. In 16 bits, with fp32 gradients, they take 1.2 GB."""
_MOST_AT_ONCE = 4_000_000
"""Up to here it also makes one FSDP unit of them, since a unit's fixed cost outweighs what overlap could gain."""


class FSDP(MeshBuilder):
    """Data, context, tensor, pipeline and expert parallelism. All axes but `ep` multiply to the number of ranks."""

    dp_replicate: PositiveInt | Auto = 1
    """Copies of the model, which work on different samples. `auto` takes the ranks left over, or one for each node."""
    dp_shard: PositiveInt | Auto = "auto"
    """Ranks that work on different samples and divide one copy's weights. `auto` takes the ranks left over."""
    cp: PositiveInt = 1
    """Ranks that divide each sample's tokens. They divide the weights too."""
    tp: PositiveInt = 1
    """Ranks that divide each block's heads and MLP, and the vocabulary."""
    pp: PositiveInt = 1
    """Ranks that divide the layers."""
    ep: PositiveInt = 1
    """Ranks that divide each layer's experts, and send each other tokens. They are some of `dp_shard x cp`."""
    reshard: bool | Auto = "auto"
    """Free each block's gathered weights after each use: less memory, more traffic. `auto` does so for large models."""
    cp_rotate: Literal["allgather", "ring"] = "allgather"
    """How keys and values move. `allgather` holds a layer's for the whole sample; `ring` stays at the local length."""
    pp_schedule: Literal["1f1b", "interleaved"] = "1f1b"
    """`interleaved` gives each rank several stages, for less idle time and more traffic."""
    pp_stages_per_rank: PositiveInt | Auto = "auto"
    """`auto` is 1 under `1f1b`, and 2 under `interleaved`."""

    @property
    def stages_per_rank(self) -> int:
        if self.pp_stages_per_rank == "auto":
            return 2 if self.pp_schedule == "interleaved" else 1
        return self.pp_stages_per_rank

    @model_validator(mode="after")
    def _stages_suit_schedule(self) -> Self:
        if (self.stages_per_rank > 1) != (self.pp_schedule == "interleaved"):
            raise ValueError("pp_stages_per_rank is 1 under pp_schedule: 1f1b, and 2 or more under interleaved")
        return self

    def layout(self, world: World, shape: ModelShape, split: Split | None) -> Layout:
        axes = self._axes(world)
        if reason := obstacle(axes, world.size, shape, split, self.stages_per_rank):
            candidates = nearest_first(axes, world.size)
            working = (a for a in candidates if not obstacle(a, world.size, shape, split, self.stages_per_rank))
            offers = "".join(f"\n  {other.overrides(axes)}" for other in islice(working, 3))
            raise UserError(f"mesh: {reason}. The nearest that work on {world.size} rank(s):{offers}")
        shards, weights = axes.dp_shard * axes.cp, shape.matrix_weights // (axes.tp * axes.pp)
        if shards % self.ep:
            raise UserError(
                f"mesh: ep is taken from the ranks that shard the weights, and {self.ep} does not divide dp_shard "
                f"{axes.dp_shard} x cp {axes.cp}. Set mesh.ep={math.gcd(shards, self.ep)}, or change --nproc."
            )
        reshard = shards > 1 and weights > _MOST_KEPT if self.reshard == "auto" else self.reshard
        return Layout(
            axes._asdict() | ({"ep": self.ep} if self.ep > 1 else {}),
            axes.data_ranks(world),
            parameter_shards=shards,
            sequence_shards=axes.cp,
            feature_shards=axes.tp,
            stages=axes.pp,
            stages_per_rank=self.stages_per_rank if axes.pp > 1 else 1,
            keeps_gathered=not reshard,
            gathers_at_once=self.reshard == "auto" and weights <= _MOST_AT_ONCE,
            expert_shards=self.ep,
        )

    def build(self, layout: Layout, device: Device, precision: Precision) -> Mesh:
        if all(size == 1 for size in layout.axes.values()):
            return _OneProcess(layout, device)
        return DistributedMesh(self.cp_rotate, layout, device)

    def _axes(self, world: World) -> Axes:
        """The sizes asked for, each `auto` as near as it can come to using every rank."""
        data = max(1, world.size // (self.pp * self.cp * self.tp))
        replicas = self.dp_replicate
        if replicas == "auto":
            nodes = Axes(self.pp, 1, data, self.cp, self.tp).data_ranks(world).nodes
            replicas = nodes if self.dp_shard == "auto" else max(1, data // self.dp_shard)
        shards = max(1, data // replicas) if self.dp_shard == "auto" else self.dp_shard
        return Axes(self.pp, replicas, shards, self.cp, self.tp)


class _OneProcess(Mesh):
    def __init__(self, layout: Layout, device: Device) -> None:
        self.layout, self._device = layout, device

    def shard(self, model: GPT) -> ShardedModel:
        return LocalModel(model, self._device.torch)
