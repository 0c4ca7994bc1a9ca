"""The standard architecture on the public layers."""

from torch import nn

import turnout
from turnout.api import MLP, BlockBuilder, Norm, Residual, SelfAttention


class Block(nn.Module):
    def __init__(self, shape, layer, attention):
        super().__init__()
        self.attention_norm, self.attention = Norm(shape), SelfAttention(shape, attention)
        self.mlp_norm, self.mlp = Norm(shape), MLP(shape)
        self.first, self.second = Residual(shape.dropout, 2 * layer + 1), Residual(shape.dropout, 2 * layer + 2)

    def forward(self, x, context):
        x, normed = self.attention_norm.fork(x, context)
        x, normed = self.first.with_norm(x, self.attention(normed, context), self.mlp_norm, context)
        return self.second(x, self.mlp(normed), context)


class Builder(BlockBuilder):
    def build(self, shape, layer, attention):
        return Block(shape, layer, attention)


@turnout.hookimpl
def turnout_block():
    yield turnout.Component("layered", "The standard architecture", Builder)
