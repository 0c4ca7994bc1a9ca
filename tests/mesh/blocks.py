"""Blocks such as others write, with the habits that sharding can get wrong."""

from dataclasses import replace

import torch
from torch import nn

from turnout.api import BlockBuilder, Normal, Output, TorchAttention
from turnout_plugins.blocks.optimized import Optimized, OptimizedBlock
from turnout_plugins.blocks.standard import Standard
from turnout_plugins.losses.plain import TorchCrossEntropy, cross_entropy


class Irregular(nn.Module):
    def __init__(self, shape, attention):
        super().__init__()
        self.heads, self.attention = shape.n_heads, attention
        self.qkv = nn.Linear(shape.d_model, 3 * shape.d_model)
        self.frozen = nn.Linear(shape.d_model, shape.d_model).requires_grad_(False)
        self.unused = nn.Linear(3, 5)
        self.rare, self.twin = nn.Linear(shape.d_model, shape.d_model), nn.Linear(shape.d_model, shape.d_model)
        self.twin.weight = self.rare.weight
        self.gain = nn.Parameter(torch.empty(1))  # Most ranks hold none of it.
        self.initial = {"gain": Normal(mean=0.5)}
        self.register_buffer("shift", torch.linspace(-1, 1, shape.d_model))

    def forward(self, x, context):
        query, key, value = self.qkv(x + self.shift).unflatten(-1, (3, self.heads, -1)).unbind(2)
        mixed = self.frozen(self.attention(query, key, value, context).flatten(2)) * self.gain
        # Like an expert, this runs only for some samples, and so only on some ranks and micro-batches.
        if context.keys is not None and (chosen := context.keys % 8 == 0).any():
            mixed = mixed + self.twin(self.rare(x)) * chosen[:, None, None]
        return x + mixed.to(x.dtype)


class IrregularBuilder(BlockBuilder):
    """It states no `Split`."""

    def build(self, shape, layer, attention):
        return Irregular(shape, attention)


class WithScalar(Standard):
    def build(self, shape, layer, attention):
        block = super().build(shape, layer, attention)
        block.gain, block.initial = nn.Parameter(torch.empty(())), {"gain": Normal()}
        return block


class SharedByLayers(Standard):
    _first: list = []  # noqa: RUF012 (pydantic copies it for each instance)

    def build(self, shape, layer, attention):
        block = super().build(shape, layer, attention)
        self._first.append(block.mlp)
        block.mlp = self._first[0]
        return block


class WrongSplit(Standard):
    changes: dict

    def split(self, shape):
        return replace(super().split(shape), **self.changes)


class WithOwnAttention(Standard):
    def build(self, shape, layer, attention):
        def attend(query, key, value, context):
            return TorchAttention().attend(query, key, value, context.mask)

        return super().build(shape, layer, attend)


class Failing(Standard):
    def build(self, shape, layer, attention):
        def attend(*arguments):
            if layer == 1:
                raise MemoryError("no room for layer 1")
            return attention(*arguments)

        return super().build(shape, layer, attend)


class Reporting(OptimizedBlock):
    """It uses all that the context has, and returns terms from both sides of a branch, some only in its last layer."""

    def __init__(self, shape, layer, attention):
        super().__init__(shape, layer, attention)
        self.router, self.last = nn.Linear(shape.d_model, 3), layer == shape.n_layers - 1

    def forward(self, x, context):
        even = context.tokens % 2 == 0
        x = super().forward(x + context.embedding * context.own_rows(even)[..., None], context)
        losses = {"z": self.router(x).logsumexp(-1).square() * (1 + context.step)}
        return Output(x, losses | ({"size": x.square().mean(-1)} if self.last else {}), {"even": even})


class ReportingBuilder(Optimized):
    reads_embedding = True

    def build(self, shape, layer, attention):
        return Reporting(shape, layer, attention)

    def logit_cap(self):
        return 2.0


def with_z_loss(hidden, head, labels, grad):
    lse = head.logits(hidden).logsumexp(1)
    lse = lse if head.merge is None else head.merge(lse)
    return Output(cross_entropy(hidden, head, labels, grad), losses={"logit_z": 0.1 * lse.square()})


class ZLoss(TorchCrossEntropy):
    def build(self):
        return with_z_loss
