"""The two branches of a transformer block as layers, in which the most is fused."""

import math

from torch import Tensor

from turnout.contracts.attention import Attention, unpack
from turnout.contracts.batch import Context
from turnout.contracts.block import Split
from turnout.contracts.shape import ModelShape
from turnout.model.kernels import ActivationKind
from turnout.model.layers import Layer, Linear, Rotary, is_plain


def input_projection(outputs: int, shape: ModelShape) -> Linear:
    """A projection out of the residual stream."""
    return Linear(shape.d_model, outputs, bias=shape.bias, std=shape.init_std)


def output_projection(inputs: int, shape: ModelShape) -> Linear:
    """A projection into the residual stream. It starts small, so that the variance there does not grow with depth."""
    return Linear(inputs, shape.d_model, bias=shape.bias, std=shape.init_std / math.sqrt(2 * shape.n_layers))


class SelfAttention(Layer):
    """The projections `qkv` and `out` around the attention function, with the shape's heads and positions."""

    def __init__(self, shape: ModelShape, attention: Attention) -> None:
        super().__init__()
        self.attend, self.rotary = attention, Rotary(shape)
        self._packed = (-1, shape.group + 2, shape.head_dim)
        self.qkv = input_projection((shape.n_heads + 2 * shape.n_kv_heads) * shape.head_dim, shape)
        self.out = output_projection(shape.n_heads * shape.head_dim, shape)

    def heads(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values before any rotation, for a subclass that changes them on their way to `attend`."""
        return unpack(self.qkv(x).unflatten(-1, self._packed))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """(batch, length, d_model) to the same shape."""
        if is_plain(self.rotary, Rotary):
            qkv = self.qkv(x).unflatten(-1, self._packed)
            mixed = self.kernels.self_attention(qkv, self.rotary.rotation(context), self.attend, context)
        else:
            query, key, value = self.heads(x)
            mixed = self.attend(self.rotary(query, context), self.rotary(key, context), value, context)
        out: Tensor = self.out(mixed.flatten(2))
        return out


class MLP(Layer):
    """The projections `up`, `down` and for SwiGLU `gate`, around the shape's activation or the one given."""

    def __init__(self, shape: ModelShape, activation: ActivationKind | None = None) -> None:
        super().__init__()
        self.activation: ActivationKind = activation or shape.mlp
        self.gate = input_projection(shape.d_mlp, shape) if self.activation == "swiglu" else None
        self.up, self.down = input_projection(shape.d_mlp, shape), output_projection(shape.d_mlp, shape)

    def forward(self, x: Tensor) -> Tensor:
        """(batch, length, d_model) to the same shape."""
        gate, up, down = self.gate, self.up, self.down
        if is_plain(up, Linear) and is_plain(down, Linear) and (gate is None or is_plain(gate, Linear)):
            gating = None if gate is None else gate.projection()
            return self.kernels.mlp(x, up.projection(), gating, down.projection(), self.activation)
        out: Tensor = down(self.kernels.activate(up(x), None if gate is None else gate(x), self.activation))
        return out


def split_branches(
    shape: ModelShape, attention: str = "attention", mlp: str = "mlp", axes: dict[str, int] | None = None
) -> Split:
    """The `Split` of a block with a `SelfAttention` and an `MLP` under these names, and any further `axes` to cut."""
    widening = [f"{attention}.qkv", f"{mlp}.up", *([f"{mlp}.gate"] if shape.mlp == "swiglu" else [])]
    parts = ["weight", "bias"] if shape.bias else ["weight"]
    cut = {f"{layer}.{part}": 0 for layer in widening for part in parts}
    cut |= {f"{attention}.out.weight": 1, f"{mlp}.down.weight": 1}
    units = {"model.n_kv_heads": shape.n_kv_heads, "model.d_mlp": shape.d_mlp}
    return Split((attention, mlp), cut | (axes or {}), units)
