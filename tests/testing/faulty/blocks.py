from dataclasses import replace

import torch
from torch import nn
from torch.nn import functional as F

from turnout.api import STANDARD_LAYOUT, Output, Split
from turnout_plugins.blocks.standard import Standard, StandardBlock


def block_with(change):
    """The standard block, whose result is `change(block, its output, context)`."""

    class Changed(StandardBlock):
        def forward(self, x, context):
            return change(self, super().forward(x, context), context)

    class Builder(Standard):
        def build(self, shape, layer, attention):
            block = Changed(shape, layer, attention)
            block.layer = layer
            block.register_buffer("calls", torch.zeros(()))
            return block

        def split(self, shape):
            return None

    return Builder()


def adding(change):
    return block_with(lambda block, x, context: x + change(x, context).to(x.dtype))


def with_term(term, name="extra"):
    return block_with(lambda block, x, context: Output(x, losses={name: term(x.float().square().mean(-1))}))


def count_calls(block, x, context):
    block.calls += 1
    return x


_LEFT = {}


def leave_for_next_layer(block, x, context):
    if block.layer == 0:
        _LEFT["first"] = x
    return x + _LEFT["first"]


class OwnPositions(Standard):
    def build(self, shape, layer, attention):
        def renumber(module, arguments):
            x, context = arguments
            return x, replace(context, positions=torch.arange(x.shape[1]).expand(x.shape[:2]))

        block = super().build(shape, layer, attention)
        block.register_forward_pre_hook(renumber)
        return block


class Renamed(Standard):
    layout = STANDARD_LAYOUT

    def build(self, shape, layer, attention):
        block = super().build(shape, layer, attention)
        block.extra = nn.Linear(2, 2)
        return block


class Capped(Standard):
    def logit_cap(self):
        return 2.0


class Missplit(Standard):
    def split(self, shape):
        axes = {name: axis for name, axis in super().split(shape).axes.items() if "mlp" not in name}
        return Split(("attention", "mlp"), axes)


FAULTS = {
    "peeks": (adding(lambda x, _: x.roll(-1, dims=1)), "sees the future"),
    "peeks at ids": (adding(lambda _, context: context.tokens.roll(-1, dims=1)[..., None]), "sees the future"),
    "own attention": (
        adding(lambda x, _: F.scaled_dot_product_attention(x, x, x, is_causal=True)),
        "bypasses the attention function",
    ),
    "own dropout": (adding(lambda x, _: F.dropout(x, 0.5)), "Two calls gave two results"),
    "own positions": (OwnPositions(), "Take positions from context.positions"),
    "term peeks": (with_term(lambda term: term.flip(1)), "sees the future.*term 'extra'"),
    "term over samples": (with_term(lambda term: term * term.mean(0)), "term 'extra' depends on the other samples"),
    "term summed": (with_term(torch.mean), r"'extra' has the shape \[\]"),
    "term's name": (with_term(torch.clone, "loss"), "'loss', a name that the metrics have"),
    "embedding": (adding(lambda _, context: context.embedding), "reads_embedding = True"),
    "embedding, if any": (
        adding(lambda x, context: x if context.embedding is None else context.embedding),
        "reads_embedding = True",
    ),
    "labels": (adding(lambda x, context: x * context.labeled[..., None]), "as generation gives it"),
    "buffer": (block_with(count_calls), "changed blocks.0.calls. Buffers are not saved"),
    "side channel": (block_with(leave_for_next_layer), "leaves a tensor for another"),
    "renamed": (Renamed(), "claims the standard layout, but its parameters differ: blocks.0.extra"),
    "capped": (Capped(), "claims the standard layout, but with the same weights"),
    "split": (Missplit(), "The Split must cut"),
}
