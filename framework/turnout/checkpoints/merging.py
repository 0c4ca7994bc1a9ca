"""A model that was trained with an adapter, as the plain model that computes the same."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from turnout.checkpoints.adaptation import Adaptation
from turnout.checkpoints.blocks import choose_component
from turnout.checkpoints.pretrained import Pretrained
from turnout.contracts.weight import Weight
from turnout.model.adapter import Adapter, AdapterBuilder, Target
from turnout.model.initial import give_memory, parameters_on_meta
from turnout.model.kernels import Projection
from turnout.model.tuning import ADAPTER
from turnout.registry.discovery import Registry


def merged(model: Pretrained, registry: Registry) -> Pretrained:
    """Each adapter is merged into its projection in fp32 when that is read. Any other model is returned as it is."""
    if (adaptation := model.adaptation) is None:
        return model
    builder = adapter_builder(adaptation, registry)
    targets = {target.name: target for target in adaptation.targets}

    @lru_cache(maxsize=1)  # An export reads a weight in several pieces.
    def projection(name: str) -> Mapping[str, Tensor | None]:
        target = targets[name]
        weight = read_whole(model, f"{name}.weight", target.weight_shape)
        bias = read_whole(model, f"{name}.bias", (target.outputs,)) if target.bias else None
        return read_adapter(model, builder, target).merge(Projection(weight, bias))._asdict()

    @torch.no_grad()
    def load(shards: Sequence[Weight]) -> None:
        plain = []
        for shard in shards:
            name, _, kind = shard.name.rpartition(".")
            if name in targets and (whole := projection(name).get(kind)) is not None:
                shard.values.copy_(shard.part(whole))
            else:
                plain.append(shard)
        model.load(plain)

    def check(names: Collection[str]) -> None:
        model.check_parameters({*names, *adaptation.parameters})

    return replace(model, check_parameters=check, load=load, adaptation=None)


def adapter_builder(adaptation: Adaptation, registry: Registry) -> AdapterBuilder:
    builder: AdapterBuilder = choose_component("adapter", adaptation.adapter, registry).options
    return builder


def read_adapter(model: Pretrained, builder: AdapterBuilder, target: Target) -> Adapter:
    """One projection's trained adapter, whole and in fp32."""
    with parameters_on_meta():
        adapter = builder.build(target)
    give_memory(adapter, lambda name, meta: read_whole(model, f"{target.name}.{ADAPTER}.{name}", tuple(meta.shape)))
    return adapter.requires_grad_(False).eval()


def read_whole(model: Pretrained, name: str, shape: tuple[int, ...]) -> Tensor:
    values = torch.empty(shape)
    model.load([Weight(name, shape, values, (0,) * len(shape))])
    return values
