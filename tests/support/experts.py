"""A mixture of experts written out token by token, and an outside block with a router of its own."""

import torch
from torch.nn import functional as F

from turnout.api import BlockBuilder, Experts, Norm, SelfAttention


def plain_mixture(x, chosen, weights, up, gate, down):
    """(tokens, d_model) through SwiGLU experts, or without a gate through GELU ones."""
    hidden = torch.einsum("td,tkhd->tkh", x, up[chosen])
    hidden = F.gelu(hidden) if gate is None else F.silu(torch.einsum("td,tkhd->tkh", x, gate[chosen])) * hidden
    return torch.einsum("tkh,tkdh,tk->td", hidden, down[chosen], weights)


class HashedBlock(torch.nn.Module):
    """Routes by the token's id, to the first `used` of four experts."""

    def __init__(self, shape, attention, used):
        super().__init__()
        self.norm, self.attention = Norm(shape), SelfAttention(shape, attention)
        self.experts, self.used = Experts(shape, 4, 12), used

    def forward(self, x, context):
        x = x + self.attention(self.norm(x), context).to(x.dtype)
        chosen = context.tokens[..., None] % self.used
        return x + self.experts(x, chosen=chosen, weights=torch.ones_like(chosen, dtype=x.dtype)).to(x.dtype)


class Hashed(BlockBuilder):
    used: int = 4

    def build(self, shape, layer, attention):
        return HashedBlock(shape, attention, self.used)
