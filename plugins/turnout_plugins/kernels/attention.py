"""Attention as ops, and the back end that runs them. Shapes and masks are those of `AttentionBackend`.

Tensors may have any strides but the last, so a packed projection and a cache are read where they lie.
"""

from typing import Any

import torch
from torch import Tensor

from turnout.api import AttentionBackend, Mask
from turnout_plugins.kernels.op import op

Maybe = Tensor | None


def _outputs(like: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    batch, queries, *_, head_dim = like.shape
    return like.new_empty((batch, queries, heads, head_dim)), like.new_empty(
        (batch, heads, queries), dtype=torch.float32
    )


@op("attention(Tensor query, Tensor key, Tensor value, SymInt offset, Tensor? starts) -> (Tensor, Tensor)")
def attention(query: Tensor, key: Tensor, value: Tensor, offset: int, starts: Maybe) -> tuple[Tensor, Tensor]:
    """The output and its logsumexp."""
    return _outputs(query, query.shape[2])


@op(
    "attention_backward(Tensor grad, Tensor query, Tensor key, Tensor value, Tensor out, Tensor lse, SymInt offset, "
    "Tensor? starts) -> (Tensor, Tensor, Tensor)"
)
def attention_backward(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    """The gradients of the queries, keys and values."""
    return tuple(part.new_empty(part.shape) for part in (query, key, value))


@op("packed_attention(Tensor qkv, SymInt offset, Tensor? starts) -> (Tensor, Tensor)")
def packed_attention(qkv: Tensor, offset: int, starts: Maybe) -> tuple[Tensor, Tensor]:
    """`attention` on a projection in the layout that `unpack` reads."""
    return _outputs(qkv, qkv.shape[2] * (qkv.shape[3] - 2))


@op(
    "packed_attention_backward(Tensor grad, Tensor qkv, Tensor out, Tensor lse, SymInt offset, Tensor? starts) "
    "-> Tensor"
)
def packed_attention_backward(grad: Tensor, qkv: Tensor, *_: Any) -> Tensor:
    """The projection's gradient, in one piece."""
    return qkv.new_empty(qkv.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.offset, starts = inputs
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*tensors, *output, starts)


def _backward(ctx: Any, grad: Tensor, _: Maybe) -> tuple[Maybe, ...]:
    *tensors, starts = ctx.saved_tensors
    return *attention_backward(grad.contiguous(), *tensors, ctx.offset, starts), None, None


def _packed_backward(ctx: Any, grad: Tensor, _: Maybe) -> tuple[Maybe, ...]:
    *tensors, starts = ctx.saved_tensors
    return packed_attention_backward(grad.contiguous(), *tensors, ctx.offset, starts), None, None


attention.differentiable(_save, _backward)
packed_attention.differentiable(_save, _packed_backward)


def _described(mask: Mask) -> tuple[int, Maybe]:
    return mask.offset, None if mask.starts is None else mask.starts.contiguous()


class NativeAttention(AttentionBackend):
    """Turnout's own kernel. `TorchAttention` is its reference."""

    name = "native"

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            out, lse = attention(query, key, value, *_described(mask))
        return out, lse

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, mask: Mask
    ) -> tuple[Tensor, Tensor, Tensor]:
        tensors = (grad.contiguous(), query, key, value, out, lse.contiguous())
        grads: tuple[Tensor, Tensor, Tensor] = attention_backward(*tensors, *_described(mask))
        return grads

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> Tensor:
        out: Tensor = attention(query, key, value, *_described(mask))[0]
        return out

    def attend_packed(self, qkv: Tensor, mask: Mask) -> Tensor:
        out: Tensor = packed_attention(qkv, *_described(mask))[0]
        return out
