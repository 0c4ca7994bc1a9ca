"""The pre-norm GPT block in plain PyTorch: the reference for every other."""

import math

from torch import Tensor, nn
from torch.nn import functional as F

from turnout.api import (
    STANDARD_LAYOUT,
    Attention,
    Context,
    Dropout,
    Linear,
    ModelShape,
    Norm,
    Split,
    rotary_angles,
    rotate,
    unpack,
)
from turnout_plugins.blocks.attention import WithAttention


def _into_stream(inputs: int, shape: ModelShape) -> Linear:
    """A branch's last projection. It starts small, so that the stream's variance does not grow with depth."""
    return Linear(inputs, shape.d_model, bias=shape.bias, std=shape.init_std / math.sqrt(2 * shape.n_layers))


class SelfAttention(nn.Module):
    """(batch, length, d_model) to the same shape, without the last bias."""

    def __init__(self, shape: ModelShape, attend: Attention) -> None:
        super().__init__()
        self.shape, self.attend = shape, attend
        packed = (shape.n_heads + 2 * shape.n_kv_heads) * shape.head_dim
        self.qkv = Linear(shape.d_model, packed, bias=shape.bias, std=shape.init_std)
        self.out = _into_stream(shape.d_model, shape)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        shape = self.shape
        query, key, value = unpack(self.qkv(x).unflatten(-1, (-1, shape.group + 2, shape.head_dim)))
        if shape.positions == "rope":
            angles = rotary_angles(context.positions, shape.head_dim, shape.rope_theta)
            query, key = rotate(query, angles), rotate(key, angles)
        return F.linear(self.attend(query, key, value, context).flatten(2), self.out.weight)


class MLP(nn.Module):
    """(batch, length, d_model) to the same shape, without the last bias."""

    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.approximate = "tanh" if shape.mlp == "gelu_tanh" else "none"
        gated = shape.mlp == "swiglu"
        self.gate = Linear(shape.d_model, shape.d_mlp, bias=shape.bias, std=shape.init_std) if gated else None
        self.up = Linear(shape.d_model, shape.d_mlp, bias=shape.bias, std=shape.init_std)
        self.down = _into_stream(shape.d_mlp, shape)

    def forward(self, x: Tensor) -> Tensor:
        up = self.up(x)
        hidden = F.gelu(up, approximate=self.approximate) if self.gate is None else F.silu(self.gate(x)) * up
        return F.linear(hidden, self.down.weight)


class StandardBlock(nn.Module):
    """Each branch's last bias is added here, so that it counts once when a branch is a sum over ranks."""

    def __init__(self, shape: ModelShape, layer: int, attention: Attention) -> None:
        super().__init__()
        self.attention_norm, self.attention = Norm(shape), SelfAttention(shape, attention)
        self.mlp_norm, self.mlp = Norm(shape), MLP(shape)
        self.attention_dropout = Dropout(shape.dropout, site=2 * layer + 1)
        self.mlp_dropout = Dropout(shape.dropout, site=2 * layer + 2)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        mixed = _biased(self.attention(self.attention_norm(x), context), self.attention.out.bias)
        x = x + self.attention_dropout(mixed, context).to(x.dtype)
        fed = _biased(self.mlp(self.mlp_norm(x)), self.mlp.down.bias)
        out: Tensor = x + self.mlp_dropout(fed, context).to(x.dtype)
        return out


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


class Standard(WithAttention):
    """A pre-norm GPT block in plain PyTorch."""

    layout = STANDARD_LAYOUT

    def build(self, shape: ModelShape, layer: int, attention: Attention) -> nn.Module:
        return StandardBlock(shape, layer, attention)

    def split(self, shape: ModelShape) -> Split:
        widening = ["attention.qkv", "mlp.up", *(["mlp.gate"] if shape.mlp == "swiglu" else [])]
        parts = ["weight", "bias"] if shape.bias else ["weight"]
        axes = {f"{layer}.{part}": 0 for layer in widening for part in parts}
        axes |= {"attention.out.weight": 1, "mlp.down.weight": 1}
        return Split(("attention", "mlp"), axes, {"model.n_kv_heads": shape.n_kv_heads, "model.d_mlp": shape.d_mlp})
