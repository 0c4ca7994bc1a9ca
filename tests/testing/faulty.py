"""Plugins that each break their contract in one way."""

from dataclasses import replace

import torch
from torch import nn
from torch.nn import functional as F

import turnout
from turnout.api import STANDARD_LAYOUT, Layout, LocalModel, Mesh, MeshBuilder, Split
from turnout_plugins.blocks.standard import Standard, StandardBlock
from turnout_plugins.losses.plain import TorchCrossEntropy, cross_entropy
from turnout_plugins.mixins import FP16
from turnout_plugins.optimizers.adamw import AdamW
from turnout_plugins.partitioners.builders import Reserved


def block_with(change):
    """The standard block, with `change(x)` added to its output."""

    class Changed(StandardBlock):
        def forward(self, x, context):
            return super().forward(x, context) + change(x).to(x.dtype)

    class Builder(Standard):
        def build(self, shape, layer, attention):
            return Changed(shape, layer, attention)

        def split(self, shape):
            return None

    return Builder


Peeking = block_with(lambda x: x.roll(-1, dims=1))
Bypassing = block_with(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True))
Noisy = block_with(lambda x: F.dropout(x, 0.5))


class Renamed(Standard):
    layout = STANDARD_LAYOUT

    def build(self, shape, layer, attention):
        block = super().build(shape, layer, attention)
        block.extra = nn.Linear(2, 2)
        return block

    def split(self, shape):
        return None


class Missplit(Standard):
    def split(self, shape):
        return Split(
            ("attention", "mlp"), {name: axis for name, axis in super().split(shape).axes.items() if "mlp" not in name}
        )


class Repeating(Reserved):
    def build(self, sampling, ranks, state):
        partitioner = super().build(sampling, ranks, state)
        object.__setattr__(partitioner, "order", lambda positions: positions % (sampling.samples - 1))
        return partitioner


class Overlapping(Reserved):
    def build(self, sampling, ranks, state):
        partitioner = super().build(sampling, ranks, state)
        object.__setattr__(partitioner, "deal", lambda step, rank, deal=partitioner.deal: deal(step, 0))
        return partitioner


class Forgetful(FP16):
    def build(self, precision):
        mixin = super().build(precision)
        mixin.state_dict = lambda save=mixin.state_dict: save() | {"clean_steps": 0}
        return mixin


class Unreduced(MeshBuilder):
    def layout(self, world, shape, split):
        return Layout({"dp": world.size}, world)

    def build(self, layout, device, precision):
        class Replicas(Mesh):
            def shard(self, model):
                local = LocalModel(model, device.torch)
                local.weights = [replace(weight, owned=layout.data.rank == 0) for weight in local.weights]
                return local

        return Replicas()


class Averaging(TorchCrossEntropy):
    def build(self):
        return lambda hidden, head, labels, grad: cross_entropy(hidden, head, labels, grad) / (labels >= 0).sum()


class Unscaled(AdamW):
    def build(self, weights, precision):
        optimizer = super().build(weights, precision)
        optimizer.step = lambda grads, lr, divisor, skip, step=optimizer.step: step(grads, lr, torch.ones(()), skip)
        return optimizer


@turnout.hookimpl
def turnout_mesh():
    yield turnout.Component("unreduced", "Forgets to reduce gradients", Unreduced)
