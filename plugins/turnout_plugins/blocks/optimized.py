"""The standard block's parameters, computed by fused operations."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from turnout.api import (
    STANDARD_LAYOUT,
    Attention,
    AttentionBackend,
    Context,
    Device,
    Dropout,
    ModelShape,
    Norm,
    Precision,
    Recorder,
)
from turnout_plugins.blocks.standard import MLP, SelfAttention, Standard, StandardBlock
from turnout_plugins.kernels import activation, block_norm, heads, linear, norm, rope
from turnout_plugins.kernels.attention import NativeAttention
from turnout_plugins.kernels.op import Function
from turnout_plugins.kernels.selection import WithKernels


@dataclass(frozen=True)
class Operations:
    """The function that runs each fused operation: its op, or its reference."""

    add_norm: Function
    activation: Function
    rope: Function
    linear: Function
    heads: Function | None
    """The whole way from the stream to attention, where that does not read a packed projection."""

    @classmethod
    def choose(cls, native: Collection[str]) -> Self:
        return cls(
            partial(block_norm.add_norm, "centered_norm" in native) if "add_norm" in native else norm.reference,
            activation.project_activation if "activation" in native else activation.reference,
            rope.rope if "rope" in native else rope.reference,
            linear.linear if "linear" in native else linear.reference,
            heads.project_heads if "heads" in native else None,
        )


_NO_BRANCH = (None, None, None, None, None, 0.0)
_NO_NORM = (None, None, 0.0, False, torch.float32)


def _dropout(layer: Dropout, context: Context) -> tuple[Tensor | None, Tensor | None, Tensor | None, float]:
    if context.keys is None or not layer.rate:
        return None, None, None, 0.0
    return context.keys.contiguous(), context.stream_positions.contiguous(), layer.site, layer.rate


def _norm(layer: Norm, dtype: torch.dtype) -> tuple[Tensor, Tensor | None, float, bool, torch.dtype]:
    return layer.weight, layer.bias, layer.eps, layer.rms, dtype


def _cast(parameter: Tensor | None, like: Tensor) -> Tensor | None:
    """A parameter in the dtype of a product. Autocast does not reach inside an op."""
    return parameter if parameter is None or parameter.dtype == like.dtype else parameter.to(like.dtype)


class FusedAttention(SelfAttention):
    def __init__(self, shape: ModelShape, attend: Attention, operations: Operations) -> None:
        super().__init__(shape, attend)
        self.operations = operations

    def forward(self, x: Tensor, context: Context) -> Tensor:
        run, shape, qkv = self.operations, self.shape, self.qkv
        projection = x.contiguous(), _cast(qkv.weight, x), _cast(qkv.bias, x)
        if run.heads is not None:
            query, key, value = run.heads(*projection, context.positions, shape)
            mixed = self.attend(query, key, value, context)
        else:
            packed = run.linear(*projection).view(*x.shape[:2], -1, shape.group + 2, shape.head_dim)
            if shape.positions == "rope":
                packed = run.rope(packed, context.positions.contiguous(), shape.rope_theta, False)
            mixed = self.attend.packed(packed, context)
        out: Tensor = run.linear(mixed.flatten(2).contiguous(), _cast(self.out.weight, x), None)
        return out


class FusedMLP(MLP):
    def __init__(self, shape: ModelShape, operations: Operations) -> None:
        super().__init__(shape)
        self.operations = operations

    def forward(self, x: Tensor) -> Tensor:
        run, x = self.operations, x.contiguous()
        up = run.linear(x, _cast(self.up.weight, x), None)
        gate = None if self.gate is None else run.linear(x, _cast(self.gate.weight, x), _cast(self.gate.bias, x))
        out: Tensor = run.activation(up, gate, self.up.bias, self.approximate == "tanh", _cast(self.down.weight, x))
        return out


class OptimizedBlock(StandardBlock):
    def __init__(self, shape: ModelShape, layer: int, attention: Attention, operations: Operations) -> None:
        super().__init__(shape, layer, attention)
        self.attention, self.mlp = FusedAttention(shape, attention, operations), FusedMLP(shape, operations)
        self.operations = operations

    def forward(self, x: Tensor, context: Context) -> Tensor:
        add_norm, x = self.operations.add_norm, x.contiguous()
        stream, normed, _ = add_norm(x, *_NO_BRANCH, *_norm(self.attention_norm, context.dtype))
        x = x if stream is None else stream
        mixed = self.attention(normed, context).contiguous()
        dropout = _dropout(self.attention_dropout, context)
        x, normed, _ = add_norm(x, mixed, self.attention.out.bias, *dropout, *_norm(self.mlp_norm, context.dtype))
        fed = self.mlp(normed).contiguous()
        out: Tensor = add_norm(x, fed, self.mlp.down.bias, *_dropout(self.mlp_dropout, context), *_NO_NORM)[0]
        return out


class FusedNorm(Norm):
    def forward(self, x: Tensor) -> Tensor:
        normed: Tensor = norm.add_norm(x.contiguous(), *_NO_BRANCH, *_norm(self, x.dtype))[1]
        return normed


class FusedDropout(Dropout):
    def forward(self, x: Tensor, context: Context) -> Tensor:
        dropout = _dropout(self, context)
        return x if dropout[0] is None else norm.add_norm(None, x.contiguous(), None, *dropout, *_NO_NORM)[0]


class Optimized(WithKernels, Standard):
    """The standard block on fused kernels, with the same parameters under the same names."""

    layout = STANDARD_LAYOUT

    def resolve(self, device: Device, precision: Precision) -> Self:
        operations = ["add_norm", "activation", "rope"]
        if device.type == "cpu":
            operations += ["linear", "attention"] if self.attention == "auto" else ["linear"]
        else:
            operations += ["linear", "heads", "centered_norm"]
        resolved = super().resolve(device, precision).select("block", operations, device, precision)
        # `auto` is the only name that the native back end has.
        return resolved.model_copy(update={"attention": "auto"}) if "attention" in resolved._native else resolved

    def prefers_compile(self, device: Device) -> bool:
        """Kernels leave the compiler nothing to fuse."""
        return not self._native and super().prefers_compile(device)

    def build(self, shape: ModelShape, layer: int, attention: Attention) -> nn.Module:
        return OptimizedBlock(shape, layer, attention, Operations.choose(self._native))

    def attention_backend(self) -> AttentionBackend:
        return NativeAttention() if "attention" in self._native else super().attention_backend()

    def dropout(self, rate: float, site: int) -> Dropout:
        return FusedDropout(rate, site) if "add_norm" in self._native else Dropout(rate, site)

    def norm(self, shape: ModelShape) -> Norm:
        return FusedNorm(shape) if "add_norm" in self._native else Norm(shape)

    def linear(self) -> Function:
        return Operations.choose(self._native).linear

    def recorder(self) -> Recorder | None:
        from turnout_plugins.kernels.cpu.recording import record

        return record if "linear" in self._native else None
