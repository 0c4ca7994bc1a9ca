"""Reading a run's sharded tensors from rank 0, on any mesh. The other ranks take its orders meanwhile."""

import math
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from functools import cached_property
from typing import Any, Literal, cast

import torch
import torch.distributed as dist
from torch import Tensor

from turnout.base.collective import gathered_on_first_rank, on_first_rank
from turnout.contracts.weight import Weight
from turnout.training.assembly import Job
from turnout.training.ledger import Ledger

Kind = Literal["weights", "gradients", "updates"]
_PATIENCE = timedelta(days=365)
"""The launch's own watch times out a rank that waits for orders, and saves the run first."""


class Inspector:
    """Rank 0 gives an order with `ask`. The other ranks are in `serve`, and all then run the method of that name."""

    def __init__(self, job: Job, ledger: Ledger) -> None:
        self._job, self._ledger, self._rank = job, ledger, job.plan.world.rank
        # On the host, so that an order neither waits for a GPU nor queues behind its collectives.
        several = dist.is_initialized() and bool(job.plan.recipe.callbacks)
        self._group = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=_PATIENCE)) if several else None
        self._copies: dict[Kind, list[Weight]] = {}

    def ask(self, order: str, *arguments: Any) -> Any:
        on_first_rank(lambda: (order, arguments), self._group)
        return getattr(self, order)(*arguments)

    def serve(self) -> None:
        """Carry out orders, up to `dismiss`."""
        order = ""
        while order != "dismiss":
            order, arguments = on_first_rank(lambda: ("", ()), self._group)
            getattr(self, order)(*arguments)

    def copy_gradients(self, grads: Sequence[Tensor]) -> None:
        optimizer = self._job.optimizer
        pairs, scale = zip(optimizer.weights, grads, strict=True), optimizer.mixin.get_grad_div_scale()
        self._copies["gradients"] = [replace(weight, values=grad / scale) for weight, grad in pairs if weight.owned]

    def copy_weights(self) -> None:
        """Call this just before an update, when the activations are gone, and `after_update` after it."""
        self._copies["updates"] = [replace(w, values=w.values.clone()) for w in self._job.optimizer.weights if w.owned]

    def after_update(self) -> None:
        weights = (weight for weight in self._job.optimizer.weights if weight.owned)
        for before, after in zip(self._copies.get("updates", ()), weights, strict=False):
            torch.sub(after.values, before.values, out=before.values)

    def forget(self) -> None:
        self._copies.clear()

    def dismiss(self, stop: bool, save: bool) -> None:
        self._ledger.stopping |= stop
        self._ledger.save_wanted |= save

    def beat(self) -> None:
        self._ledger.beat()

    def read(self, step: int) -> None:
        self._ledger.read(step)

    def names(self, kind: Kind) -> list[str]:
        """In the model's order."""
        found = {shard.name for shards in self._layouts for shard in shards if kind == "weights" or shard.trainable}
        return [name for name in self._job.parameters if name in found]

    def norms(self, kind: Kind) -> dict[str, float]:
        shards = self._shards(kind)
        # In float64, where the squares of small updates and of large gradients all fit.
        local = [torch.linalg.vector_norm(shard.values, dtype=torch.float64) for shard in shards]
        own = dict(zip((shard.name for shard in shards), torch.stack(local).tolist() if local else (), strict=True))
        parts = gathered_on_first_rank(own, self._group)
        names = [name for name in self._job.parameters if any(name in part for part in parts)]
        return {name: math.hypot(*(part.get(name, 0.0) for part in parts)) for name in names}

    def gather(self, kind: Kind, name: str) -> Tensor | None:
        """A copy of one whole tensor, on rank 0's device."""
        own, layouts = [shard for shard in self._shards(kind) if shard.name == name], self._layouts
        if self._rank > 0:
            for shard in (shard for shard in own if shard.values.numel()):
                dist.send(shard.values.cpu().float().contiguous(), 0, self._group)
            return None
        parts = [(rank, shard) for rank, shards in enumerate(layouts) for shard in shards if shard.name == name]
        whole = torch.empty(parts[0][1].shape, device=self._job.plan.device.torch)
        for rank, shard in parts:
            values = own[0].values if rank == 0 else torch.empty_like(shard.values, device="cpu")
            if rank > 0 and values.numel():
                dist.recv(values, rank, self._group)
            shard.part(whole).copy_(values)
        return whole

    def _shards(self, kind: Kind) -> list[Weight]:
        return [w for w in self._job.model.weights if w.owned] if kind == "weights" else self._copies[kind]

    @cached_property
    def _layouts(self) -> list[list[Weight]]:
        """On rank 0, the shards that each rank owns, on the meta device."""
        own = [
            Weight(w.name, w.shape, torch.empty(w.values.shape, device="meta"), w.offset, trainable=w.trainable)
            for w in self._shards("weights")
        ]
        return gathered_on_first_rank(own, self._group)
