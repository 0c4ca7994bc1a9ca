"""Attention as ops, and the back end that runs them. Shapes and masks are those of `AttentionBackend`.

Tensors may have any strides but the last, so a packed projection and a cache are read where they lie.
"""

from typing import Any

import torch
from torch import Tensor

from turnout.api import AttentionBackend, Mask
from turnout_plugins.kernels.op import op

Attended = tuple[Tensor, Tensor]
"""The output and its logsumexp."""
Gradients = tuple[Tensor, Tensor, Tensor]


def _outputs(like: Tensor, heads: int) -> Attended:
    batch, queries, *_, head_dim = like.shape
    lse = like.new_empty((batch, heads, queries), dtype=torch.float32)
    return like.new_empty((batch, queries, heads, head_dim)), lse


@op("attention(Tensor query, Tensor key, Tensor value, SymInt offset, Tensor? starts) -> (Tensor, Tensor)")
def attention(query: Tensor, key: Tensor, value: Tensor, offset: int, starts: Tensor | None) -> Attended:
    return _outputs(query, query.shape[2])


@op(
    "attention_backward(Tensor grad, Tensor query, Tensor key, Tensor value, Tensor out, Tensor lse, SymInt offset, "
    "Tensor? starts) -> (Tensor, Tensor, Tensor)"
)
def attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    offset: int,
    starts: Tensor | None,
) -> Gradients:
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


@op("packed_attention(Tensor qkv, SymInt offset, Tensor? starts) -> (Tensor, Tensor)")
def packed_attention(qkv: Tensor, offset: int, starts: Tensor | None) -> Attended:
    """`attention` on a projection in the layout that `unpack` reads."""
    return _outputs(qkv, qkv.shape[2] * (qkv.shape[3] - 2))


@op(
    "packed_attention_backward(Tensor grad, Tensor qkv, Tensor out, Tensor lse, SymInt offset, Tensor? starts) "
    "-> Tensor"
)
def packed_attention_backward(
    grad: Tensor, qkv: Tensor, out: Tensor, lse: Tensor, offset: int, starts: Tensor | None
) -> Tensor:
    """The projection's gradient, in one piece."""
    return qkv.new_empty(qkv.shape)


def _bounds(mask: Mask, query: Tensor) -> tuple[int, Tensor | None]:
    starts = mask.without_window(query).starts
    return mask.offset, None if starts is None else starts.contiguous()


class _AttendPacked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, offset: int, starts: Tensor | None) -> Tensor:
        out, lse = packed_attention(qkv, offset, starts)
        ctx.offset = offset
        ctx.save_for_backward(qkv, out, lse, starts)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        qkv, out, lse, starts = ctx.saved_tensors
        return packed_attention_backward(grad.contiguous(), qkv, out, lse, ctx.offset, starts), None, None


class NativeAttention(AttentionBackend):
    """Turnout's own CPU kernel. `TorchAttention` is its reference."""

    name, takes_windows = "native", True

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> Attended:
        with torch.no_grad():
            return attention(_dense(query), _dense(key), _dense(value), *_bounds(mask, query))

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, mask: Mask
    ) -> Gradients:
        grad, query, key, value = _dense(grad), _dense(query), _dense(key), _dense(value)
        return attention_backward(grad, query, key, value, out, lse.contiguous(), *_bounds(mask, query))

    def attend_packed(self, qkv: Tensor, mask: Mask) -> Tensor:
        out: Tensor = _AttendPacked.apply(_dense(qkv), *_bounds(mask, qkv))
        return out


def _dense(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()
