"""A block with ideas from the modded-nanogpt speedrun, by Keller Jordan and its other contributors."""

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from turnout.api import (
    MLP,
    Attention,
    BlockBuilder,
    Context,
    ModelShape,
    Norm,
    Normal,
    Residual,
    SelfAttention,
    Split,
    split_branches,
)


class Speedrun(BlockBuilder):
    """Squared ReLU, QK-norm, projections that start at zero, value embeddings, an embedding skip and capped logits."""

    cap: PositiveFloat | None = 15.0
    """The soft bound on the logits."""

    reads_embedding = True

    def build(self, shape: ModelShape, layer: int, attention: Attention) -> nn.Module:
        return SpeedrunBlock(shape, layer, attention)

    def split(self, shape: ModelShape) -> Split:
        # Each rank has some of the key and value heads, and so those columns of the value embedding.
        return split_branches(shape, axes={"attention.values.weight": 1})

    def logit_cap(self) -> float | None:
        return self.cap


class SpeedrunAttention(SelfAttention):
    """Normalizes the queries and keys, and adds to the values an embedding of the token."""

    def __init__(self, shape: ModelShape, attention: Attention) -> None:
        super().__init__(shape, attention, qk_norm="head" if shape.qk_norm == "none" else shape.qk_norm)
        self.values = nn.Embedding(shape.vocab_size, shape.n_kv_heads * shape.head_dim)

    def heads(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = super().heads(x, context)
        return query, key, value + self.values(context.tokens).view_as(value)


class SpeedrunBlock(nn.Module):
    def __init__(self, shape: ModelShape, layer: int, attention: Attention) -> None:
        super().__init__()
        self.attention_norm, self.attention = Norm(shape), SpeedrunAttention(shape, attention)
        # Squared ReLU takes the place of GELU, the default. Any other `model.mlp` stands.
        self.mlp_norm, self.mlp = Norm(shape), MLP(shape, "relu2" if shape.mlp == "gelu" else shape.mlp)
        self.add_attention, self.add_mlp = (Residual(shape.dropout, site=2 * layer + branch) for branch in (1, 2))
        self.skip = nn.Parameter(torch.empty(1))
        # Each block starts as the identity.
        self.initial = {"skip": Normal()}
        self.attention.out.initial["weight"] = self.mlp.down.initial["weight"] = Normal()

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """(batch, length, d_model) to the same shape and dtype."""
        x, normed = self.attention_norm.fork(x.addcmul(self.skip.to(x.dtype), context.embedding).to(x.dtype), context)
        x, normed = self.add_attention.with_norm(x, self.attention(normed, context), self.mlp_norm, context)
        return self.add_mlp(x, self.mlp(normed), context)
