"""Rotary positions, on their own or while a packed projection is split into queries, keys and values, with QK-norm."""

from typing import Any

import torch
from torch import Tensor

from turnout.api import NormWeights, Rotation, unpack
from turnout_plugins.kernels.op import op

Heads = tuple[Tensor, Tensor, Tensor]


@op("rope(Tensor x, Tensor positions, Tensor frequencies, float magnitude, bool inverse) -> Tensor")
def rope(x: Tensor, positions: Tensor, frequencies: Tensor, magnitude: float, inverse: bool) -> Tensor:
    """`x` rotated as a `Rotation` of these fields says, or rotated back.

    It is (batch, length, heads, head_dim), or a packed projection, whose values are copied.
    """
    return torch.empty_like(x)


@op("split_heads(Tensor qkv, Tensor? positions, Tensor? frequencies, float magnitude) -> (Tensor, Tensor, Tensor)")
def split_heads(qkv: Tensor, positions: Tensor | None, frequencies: Tensor | None, magnitude: float) -> Heads:
    """`rope` if there are positions, and then `unpack`, into contiguous tensors."""
    return _separate(qkv)


@op(
    "join_heads(Tensor query, Tensor key, Tensor value, Tensor? positions, Tensor? frequencies, float magnitude) "
    "-> Tensor"
)
def join_heads(
    query: Tensor, key: Tensor, value: Tensor, positions: Tensor | None, frequencies: Tensor | None, magnitude: float
) -> Tensor:
    """The reverse of `split_heads`."""
    batch, length, groups, head_dim = key.shape
    return query.new_empty((batch, length, groups, query.shape[2] // groups + 2, head_dim))


@op(
    "split_normed_heads(Tensor qkv, Tensor? positions, Tensor? frequencies, float magnitude, Tensor query_gain, "
    "Tensor key_gain, float eps) -> (Tensor, Tensor, Tensor)"
)
def split_normed_heads(
    qkv: Tensor,
    positions: Tensor | None,
    frequencies: Tensor | None,
    magnitude: float,
    query_gain: Tensor,
    key_gain: Tensor,
    eps: float,
) -> Heads:
    """`split_heads` after an RMSNorm of each query and key, where `fuses_norms` allows it."""
    return _separate(qkv)


@op(
    "join_normed_heads(Tensor query, Tensor key, Tensor value, Tensor qkv, Tensor? positions, Tensor? frequencies, "
    "float magnitude, Tensor query_gain, Tensor key_gain, float eps) -> (Tensor, Tensor)"
)
def join_normed_heads(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    qkv: Tensor,
    positions: Tensor | None,
    frequencies: Tensor | None,
    magnitude: float,
    query_gain: Tensor,
    key_gain: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """From the heads' gradients to that of `qkv`, and to each head's fp32 share in that of its gain."""
    return torch.empty_like(qkv), qkv.new_empty(qkv.shape[2:], dtype=torch.float32)


def fuses_norms(query: NormWeights, key: NormWeights, rotation: Rotation | None) -> bool:
    """Whether the norms differ only in their gains, and a head is shared evenly by some threads of one warp."""
    alike = query.rms and key.rms and query.eps == key.eps and query.gain.dtype == key.gain.dtype
    return (
        alike and len(key.gain) in (16, 32, 64, 128, 256) and (rotation is None or len(rotation.frequencies) % 4 == 0)
    )


def _separate(qkv: Tensor) -> Heads:
    batch, length, groups, slots, head_dim = qkv.shape
    query, key, value = (qkv.new_empty((batch, length, n, head_dim)) for n in (groups * (slots - 2), groups, groups))
    return query, key, value


class Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, positions: Tensor, frequencies: Tensor, magnitude: float) -> Tensor:
        ctx.magnitude = magnitude
        ctx.save_for_backward(positions, frequencies)
        return rope(x, positions, frequencies, magnitude, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        positions, frequencies = ctx.saved_tensors
        return rope(grad.contiguous(), positions, frequencies, ctx.magnitude, True), None, None, None


class SplitHeads(torch.autograd.Function):
    """For attention kernels that give three separate gradients, which the backward pass joins in one pass."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, positions: Tensor | None, frequencies: Tensor | None, magnitude: float) -> Heads:
        ctx.magnitude = magnitude
        ctx.save_for_backward(positions, frequencies)
        # Queries that share no key and need no rotation can be read where they lie.
        return (
            unpack(qkv)
            if positions is None and qkv.shape[3] == 3
            else split_heads(qkv, positions, frequencies, magnitude)
        )

    @staticmethod
    def backward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor | None, ...]:
        positions, frequencies = ctx.saved_tensors
        grad = join_heads(
            query.contiguous(), key.contiguous(), value.contiguous(), positions, frequencies, ctx.magnitude
        )
        return grad, None, None, None


class SplitNormedHeads(torch.autograd.Function):
    """Takes the arguments of `split_normed_heads`."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Heads:
        qkv, positions, frequencies, ctx.magnitude, query_gain, key_gain, ctx.eps = arguments
        ctx.save_for_backward(qkv, positions, frequencies, query_gain, key_gain)
        return split_normed_heads(*arguments)

    @staticmethod
    def backward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor | None, ...]:
        qkv, positions, frequencies, query_gain, key_gain = ctx.saved_tensors
        grads = query.contiguous(), key.contiguous(), value.contiguous()
        grad, shares = join_normed_heads(
            *grads, qkv, positions, frequencies, ctx.magnitude, query_gain, key_gain, ctx.eps
        )
        return grad, None, None, None, shares[:, :-2].sum((0, 1)), shares[:, -2].sum(0), None
