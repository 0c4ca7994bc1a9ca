"""The two branches of a transformer block as layers, in which the most is fused."""

import math

import torch
from torch import Tensor

from turnout.contracts.attention import Attention, unpack
from turnout.contracts.batch import Context
from turnout.contracts.block import Split
from turnout.contracts.shape import GATED, ModelShape, QkNormKind
from turnout.model.kernels import ActivationKind
from turnout.model.layers import Layer, Linear, Norm, Rotary, is_plain
from turnout.model.quantizer import quantized_mlp


def input_projection(outputs: int, shape: ModelShape) -> Linear:
    """A projection out of the residual stream."""
    return Linear(shape.d_model, outputs, bias=shape.bias, std=shape.init_std)


def output_projection(inputs: int, shape: ModelShape) -> Linear:
    """A projection into the residual stream."""
    return Linear(inputs, shape.d_model, bias=shape.bias, std=residual_std(shape))


def residual_std(shape: ModelShape) -> float:
    """What writes to the residual stream starts small, so that the variance there does not grow with depth."""
    return shape.init_std / math.sqrt(2 * shape.n_layers)


def qkv_projection(shape: ModelShape) -> Linear:
    """The projection to queries, keys and values, in the layout that `unpack` reads."""
    outputs = (shape.n_heads + 2 * shape.n_kv_heads) * shape.head_dim
    projection = Linear(shape.d_model, outputs, bias=shape.has_qkv_bias, std=shape.init_std)
    projection.packed = {"query": shape.group * shape.head_dim, "key": shape.head_dim, "value": shape.head_dim}
    return projection


def qk_norms(shape: ModelShape, kind: QkNormKind) -> tuple[Norm, Norm]:
    """The norms of the queries and of the keys: of each head, or for `full` over all heads."""
    queries, keys = (shape.n_heads, shape.n_kv_heads) if kind == "full" else (1, 1)
    return Norm(shape, queries * shape.head_dim), Norm(shape, keys * shape.head_dim)


class SelfAttention(Layer):
    """The projections `qkv` and `out` around the attention function, with the shape's heads, QK-norm and positions."""

    def __init__(self, shape: ModelShape, attention: Attention, qk_norm: QkNormKind | None = None) -> None:
        super().__init__()
        self.attend, self.rotary = attention, Rotary(shape, attention.layer)
        self._packed, self.qk_norm = (-1, shape.group + 2, shape.head_dim), qk_norm or shape.qk_norm
        self.qkv, self.out = qkv_projection(shape), output_projection(shape.n_heads * shape.head_dim, shape)
        if self.qk_norm != "none":
            self.query_norm, self.key_norm = qk_norms(shape, self.qk_norm)

    def heads(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, keys and values for `attend`, for a subclass that changes them on their way there."""
        qkv = self.qkv(x).unflatten(-1, self._packed)
        if self.qk_norm == "head" and self._fuses_norms():
            norms = self.query_norm.weights(), self.key_norm.weights()
            return self.kernels.normed_heads(qkv, *norms, self.rotary.rotation(context))
        query, key, value = unpack(qkv)
        if self.qk_norm == "head":
            query, key = self.query_norm(query), self.key_norm(key)
        elif self.qk_norm == "full":
            query, key = self.query_norm.over_heads(query, context), self.key_norm.over_heads(key, context)
        return self.rotary(query, context), self.rotary(key, context), value

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """(batch, length, d_model) to the same shape."""
        if self.qk_norm == "none" and type(self).heads is SelfAttention.heads and is_plain(self.rotary, Rotary):
            qkv = self.qkv(x).unflatten(-1, self._packed)
            mixed = self.kernels.self_attention(qkv, self.rotary.rotation(context), self.attend, context)
        else:
            mixed = self.attend(*self.heads(x, context), context)
        out: Tensor = self.out(mixed.flatten(2))
        return out

    def _fuses_norms(self) -> bool:
        return is_plain(self.query_norm, Norm) and is_plain(self.key_norm, Norm) and is_plain(self.rotary, Rotary)


class MLP(Layer):
    """The projections `up`, `down` and any `gate`, with the shape's activation and width or those given."""

    def __init__(self, shape: ModelShape, activation: ActivationKind | None = None, width: int | None = None) -> None:
        super().__init__()
        self.activation: ActivationKind = activation or shape.mlp
        width = width or shape.d_mlp
        self.gate = input_projection(width, shape) if self.activation in GATED else None
        self.up, self.down = input_projection(width, shape), output_projection(width, shape)

    def forward(self, x: Tensor) -> Tensor:
        """(batch, length, d_model) to the same shape."""
        gate, up, down = self.gate, self.up, self.down
        layers = [up, down] if gate is None else [up, gate, down]
        if all(is_plain(layer, Linear) for layer in layers):
            if up.quantizer is None or not torch.is_grad_enabled():
                gating = None if gate is None else gate.projection()
                return self.kernels.mlp(x, up.projection(), gating, down.projection(), self.activation)
            quantizers = [layer.quantizer for layer in layers if layer.quantizer and layer.quantizer.fuses]
            if len(quantizers) == len(layers):
                return quantized_mlp(quantizers, x, [layer.projection() for layer in layers], self.activation)
        out: Tensor = down(self.kernels.activate(up(x), None if gate is None else gate(x), self.activation))
        return out


def split_branches(
    shape: ModelShape, attention: str = "attention", mlp: str = "mlp", axes: dict[str, int] | None = None
) -> Split:
    """The `Split` of a block with a `SelfAttention` and an `MLP` under these names, and any further `axes` to cut."""
    biased = {f"{attention}.qkv": shape.has_qkv_bias, f"{mlp}.up": shape.bias}
    if shape.mlp in GATED:
        biased[f"{mlp}.gate"] = shape.bias
    if shape.qk_norm == "full":
        biased |= {f"{attention}.{name}_norm": shape.bias and shape.norm == "layernorm" for name in ("query", "key")}
    cut = {f"{layer}.{part}": 0 for layer, bias in biased.items() for part in ["weight", *["bias"] * bias]}
    cut |= {f"{attention}.out.weight": 1, f"{mlp}.down.weight": 1}
    units = {"model.n_kv_heads": shape.n_kv_heads, "model.d_mlp": shape.d_mlp}
    return Split((attention, mlp), cut | (axes or {}), units)
