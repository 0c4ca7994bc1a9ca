"""Turnout's own kernels behind the `Kernels` contract."""

from importlib import import_module
from typing import Self

import torch
from torch import Tensor

from turnout.api import (
    ActivationKind,
    AdamRates,
    AdamState,
    Attention,
    AttentionBackend,
    Context,
    Device,
    DropoutSite,
    Head,
    NormWeights,
    Precision,
    Projection,
    Recorder,
    Rotation,
    matmul_dtype,
)
from turnout_plugins.kernels import adamw, cross_entropy, linear
from turnout_plugins.kernels.activation import KINDS, Activate, ActivateAndProject
from turnout_plugins.kernels.attention import NativeAttention
from turnout_plugins.kernels.cpu.recording import record
from turnout_plugins.kernels.native_quantized import QuantizedKernels
from turnout_plugins.kernels.norm import Add, AddNorm, Normalize
from turnout_plugins.kernels.op import cast
from turnout_plugins.kernels.rope import Heads, Rotate, SplitHeads, SplitNormedHeads, fuses_norms


class Native(QuantizedKernels):
    """Turnout's C++ and CUDA kernels, compiled at their first use."""

    def resolve(self, device: Device, precision: Precision) -> Self:
        support = import_module(f"{__package__}.{device.type}").load(device, precision)
        return self.model_copy(update={"support": support})

    @property
    def variant(self) -> str:
        return self.support.variant

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        dtype = matmul_dtype(x)
        inputs = cast(x, dtype), cast(weight, dtype), cast(bias, dtype)
        out: Tensor = linear.Project.apply(*inputs, dtype in self.support.tiled)
        return out

    def matmul(self, left: Tensor, right: Tensor, out: Tensor, *, add: bool = False) -> None:
        if left.dtype in self.support.tiled:
            linear.matmul(left, right, out, add)
        else:
            super().matmul(left, right, out, add=add)

    def norm(self, x: Tensor, norm: NormWeights) -> Tensor:
        if not self._takes(x):
            return super().norm(x, norm)
        normed: Tensor = Normalize.apply(x.contiguous(), *norm)
        return normed

    def dropout(self, x: Tensor, dropout: DropoutSite) -> Tensor:
        if not self._takes(x):
            return super().dropout(x, dropout)
        dropped: Tensor = Add.apply(None, x.contiguous(), dropout)
        return dropped

    def add(self, x: Tensor, branch: Tensor, dropout: DropoutSite | None) -> Tensor:
        stream: Tensor = Add.apply(x.contiguous(), branch.expand_as(x).contiguous(), dropout)
        return stream

    def add_norm(
        self, x: Tensor, branch: Tensor | None, dropout: DropoutSite | None, norm: NormWeights, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        center = self.support.gpu and (x.dtype, dtype) == (torch.float32, torch.bfloat16) and torch.is_grad_enabled()
        branch = None if branch is None else branch.expand_as(x).contiguous()
        both: tuple[Tensor, Tensor] = AddNorm.apply(
            x.contiguous(), branch, norm.gain, norm.shift, dropout, norm.eps, norm.rms, dtype, center
        )
        return both

    def activate(self, up: Tensor, gate: Tensor | None, kind: ActivationKind) -> Tensor:
        if not self._takes(up):
            return super().activate(up, gate, kind)
        hidden: Tensor = Activate.apply(up.contiguous(), cast(gate, up.dtype), KINDS[kind])
        return hidden

    def mlp(self, x: Tensor, up: Projection, gate: Projection | None, down: Projection, kind: ActivationKind) -> Tensor:
        dtype = matmul_dtype(x)
        x = cast(x, dtype)
        # The activation's kernel adds the first bias, since its backward pass can sum that gradient for nothing.
        inputs = self.linear(x, up.weight), None if gate is None else self.linear(x, *gate), up.bias
        weights = cast(down.weight, dtype), cast(down.bias, dtype)
        out: Tensor = ActivateAndProject.apply(*inputs, *weights, KINDS[kind], dtype in self.support.tiled)
        return out

    def rope(self, x: Tensor, rotation: Rotation) -> Tensor:
        if not self._takes(x):
            return super().rope(x, rotation)
        rotated: Tensor = Rotate.apply(x.contiguous(), *_angles(rotation))
        return rotated

    def normed_heads(self, qkv: Tensor, query: NormWeights, key: NormWeights, rotation: Rotation | None) -> Heads:
        if not (self.support.gpu and self.previews and self._takes(qkv) and fuses_norms(query, key, rotation)):
            return super().normed_heads(qkv, query, key, rotation)
        heads: Heads = SplitNormedHeads.apply(qkv.contiguous(), *_angles(rotation), query.gain, key.gain, key.eps)
        return heads

    def self_attention(self, qkv: Tensor, rotation: Rotation | None, attention: Attention, context: Context) -> Tensor:
        if not self.support.gpu:
            return attention.packed(qkv if rotation is None else self.rope(qkv, rotation), context)
        query, key, value = SplitHeads.apply(qkv.contiguous(), *_angles(rotation))
        return attention(query, key, value, context)

    def attention_backend(self) -> AttentionBackend:
        return super().attention_backend() if self.support.gpu else NativeAttention()

    def logsumexp(self, logits: Tensor, head: Head) -> Tensor:
        return cross_entropy.logsumexp(logits, head.size, head.cap or 0.0)

    def cross_entropy(
        self, logits: Tensor, head: Head, labels: Tensor, lse: Tensor | None, grad: Tensor | None
    ) -> Tensor:
        return cross_entropy.cross_entropy(logits, head.size, head.cap or 0.0, labels, head.first_id, lse, grad)

    def adamw(self, state: AdamState, grads: list[Tensor], rates: AdamRates, divisor: Tensor, skip: Tensor) -> None:
        adamw.adamw(state.values, grads, state.first, state.second, state.steps, list(rates), divisor, skip)

    def recorder(self) -> Recorder | None:
        return None if self.support.gpu else record

    def _takes(self, x: Tensor) -> bool:
        """A block may hand its layers a dtype that is not the policy's."""
        return x.dtype in self.support.dtypes


def _angles(rotation: Rotation | None) -> tuple[Tensor | None, Tensor | None, float]:
    return (None, None, 1.0) if rotation is None else (rotation.positions.contiguous(), *rotation[1:])


class NativePreview(Native):
    """`native`, with the CUDA kernels for routing to experts and for QK-norm. They have not yet run on a GPU."""

    previews = True
