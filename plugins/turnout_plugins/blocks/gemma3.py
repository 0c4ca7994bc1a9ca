"""Gemma 3's block."""

from dataclasses import replace

from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from turnout.api import (
    MLP,
    Attention,
    Auto,
    Context,
    ModelShape,
    Norm,
    Normal,
    NormWeights,
    Residual,
    Rotary,
    SelfAttention,
    widen,
)
from turnout_plugins.blocks.optimized import Optimized


class GemmaNorm(Norm):
    """A norm whose gain is 1 plus its weight, and whose output is multiplied by `scale`."""

    def __init__(self, shape: ModelShape, width: int | None = None, scale: float = 1.0) -> None:
        super().__init__(shape, width)
        self.scale, self.initial["weight"] = scale, Normal()

    def weights(self) -> NormWeights:
        # In bf16, adding 1 would round a small weight away.
        gain, shift = widen(self.weight) + 1, None if self.bias is None else widen(self.bias) * self.scale
        return NormWeights(gain if self.scale == 1 else gain * self.scale, shift, self.eps, self.rms)


class Gemma3Block(nn.Module):
    def __init__(self, shape: ModelShape, layer: int, attention: Attention, options: "Gemma3") -> None:
        super().__init__()
        self.input_scale = shape.d_model**0.5 if layer == 0 else None
        self.attention = SelfAttention(shape, attention, "head" if shape.qk_norm == "none" else shape.qk_norm)
        # Attention divides by the root of the head's size, and the queries make up the difference.
        scale = 1.0 if options.query_scalar == "auto" else (shape.head_dim / options.query_scalar) ** 0.5
        self.attention.query_norm = GemmaNorm(shape, self.attention.query_norm.width, scale)
        self.attention.key_norm = GemmaNorm(shape, self.attention.key_norm.width)
        if attention.window is not None:
            self.attention.rotary = Rotary(
                replace(shape, rope_theta=options.local_rope_theta, rope_scaling=None), layer
            )
        self.mlp = MLP(shape)
        self.attention_norm, self.after_attention, self.mlp_norm, self.after_mlp = (GemmaNorm(shape) for _ in range(4))
        self.add_attention, self.add_mlp = (Residual(shape.dropout, site=2 * layer + branch) for branch in (1, 2))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x, normed = self.attention_norm.fork(x if self.input_scale is None else x * self.input_scale, context)
        mixed = self.after_attention(self.attention(normed, context))
        x, normed = self.add_attention.with_norm(x, mixed, self.mlp_norm, context)
        out: Tensor = self.add_mlp(x, self.after_mlp(self.mlp(normed)), context)
        return out


class Gemma3(Optimized):
    """A norm on both sides of each branch, QK-norm in any case, and an embedding scaled by the root of its width."""

    local_rope_theta: PositiveFloat = 10_000.0
    """The rotary base of the layers that have a window. `model.rope_theta` and `rope_scaling` are for the others."""
    query_scalar: PositiveInt | Auto = "auto"
    """Attention scores are divided by the root of this: `model.head_dim`."""
    cap: PositiveFloat | None = None
    """A soft bound on the logits."""

    static = True

    def build(self, shape: ModelShape, layer: int, attention: Attention) -> nn.Module:
        return Gemma3Block(shape, layer, attention, self)

    def norm(self, shape: ModelShape) -> Norm:
        return GemmaNorm(shape)

    def logit_cap(self) -> float | None:
        return self.cap
