"""The pre-norm GPT block in plain PyTorch: the reference for every other."""

from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from turnout.api import (
    GATED,
    STANDARD_LAYOUT,
    Attention,
    BlockBuilder,
    Context,
    Dropout,
    ModelShape,
    Norm,
    Rotary,
    Split,
    input_projection,
    output_projection,
    qk_norms,
    qkv_projection,
    split_branches,
    unpack,
)


class PlainAttention(nn.Module):
    """(batch, length, d_model) to the same shape."""

    def __init__(self, shape: ModelShape, attend: Attention, layer: int) -> None:
        super().__init__()
        self.shape, self.attend, self.rotary = shape, attend, Rotary(shape, layer)
        self.qkv, self.out = qkv_projection(shape), output_projection(shape.n_heads * shape.head_dim, shape)
        if shape.qk_norm != "none":
            self.query_norm, self.key_norm = qk_norms(shape, shape.qk_norm)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        shape = self.shape
        query, key, value = unpack(self.qkv(x).unflatten(-1, (-1, shape.group + 2, shape.head_dim)))
        if shape.qk_norm == "head":
            query, key = self.query_norm(query), self.key_norm(key)
        elif shape.qk_norm == "full":
            query, key = self.query_norm.over_heads(query, context), self.key_norm.over_heads(key, context)
        mixed = self.attend(self.rotary(query, context), self.rotary(key, context), value, context)
        out: Tensor = self.out(mixed.flatten(2))
        return out


class PlainMLP(nn.Module):
    """(batch, length, d_model) to the same shape."""

    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        gelu = partial(F.gelu, approximate="none" if shape.mlp == "gelu" else "tanh")
        self.activation = F.silu if shape.mlp == "swiglu" else gelu
        self.gate = input_projection(shape.d_mlp, shape) if shape.mlp in GATED else None
        self.up, self.down = input_projection(shape.d_mlp, shape), output_projection(shape.d_mlp, shape)

    def forward(self, x: Tensor) -> Tensor:
        up = self.up(x)
        hidden = self.activation(up) if self.gate is None else self.activation(self.gate(x)) * up
        out: Tensor = self.down(hidden)
        return out


class StandardBlock(nn.Module):
    def __init__(self, shape: ModelShape, layer: int, attention: Attention) -> None:
        super().__init__()
        self.attention_norm, self.attention = Norm(shape), PlainAttention(shape, attention, layer)
        self.mlp_norm, self.mlp = Norm(shape), PlainMLP(shape)
        self.attention_dropout = Dropout(shape.dropout, site=2 * layer + 1)
        self.mlp_dropout = Dropout(shape.dropout, site=2 * layer + 2)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = x + self.attention_dropout(self.attention(self.attention_norm(x), context), context).to(x.dtype)
        out: Tensor = x + self.mlp_dropout(self.mlp(self.mlp_norm(x)), context).to(x.dtype)
        return out


class Standard(BlockBuilder):
    """A pre-norm GPT block in plain PyTorch."""

    kernels: str = "reference"
    """A `kernels` component for its projections, norms and attention. As the reference block, it takes none unasked."""

    layout = STANDARD_LAYOUT

    def build(self, shape: ModelShape, layer: int, attention: Attention) -> nn.Module:
        return StandardBlock(shape, layer, attention)

    def split(self, shape: ModelShape) -> Split:
        return split_branches(shape)
