"""The projection to queries, keys and values, for attention kernels that give three separate gradients.

Its backward pass joins those, turns them back and sums them for the bias, in one pass.
"""

from typing import Any

import torch
from torch import Tensor

from turnout.api import ModelShape, unpack
from turnout_plugins.kernels.linear import gradient_dtype, linear, linear_backward
from turnout_plugins.kernels.op import op

Maybe = Tensor | None


@op("split_heads(Tensor qkv, Tensor? positions, float theta) -> (Tensor, Tensor, Tensor)")
def split_heads(qkv: Tensor, positions: Maybe, theta: float) -> tuple[Tensor, ...]:
    """`rope` if there are positions, and then `unpack`, into contiguous tensors."""
    batch, length, groups, slots, head_dim = qkv.shape
    return tuple(qkv.new_empty((batch, length, heads, head_dim)) for heads in (groups * (slots - 2), groups, groups))


@op(
    "join_heads(Tensor query, Tensor key, Tensor value, Tensor? positions, float theta, bool biased) "
    "-> (Tensor, Tensor?)"
)
def join_heads(
    query: Tensor, key: Tensor, value: Tensor, positions: Maybe, theta: float, biased: bool
) -> tuple[Tensor, Maybe]:
    """The reverse of `split_heads`, as (tokens, width). Also its column sums."""
    batch, length, heads, head_dim = query.shape
    width = (heads + 2 * key.shape[2]) * head_dim
    return query.new_empty((batch * length, width)), query.new_empty(width) if biased else None


class _ProjectHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Maybe, positions: Maybe, shape: ModelShape) -> Any:
        ctx.save_for_backward(x, weight, positions)
        ctx.theta, ctx.biased = shape.rope_theta, bias is not None
        # The compiler cannot trace a look at a gradient's dtype.
        ctx.dtype = weight.dtype if torch.compiler.is_compiling() else gradient_dtype(weight)
        packed = linear(x, weight, bias).unflatten(-1, (-1, shape.group + 2, shape.head_dim))
        # Queries that share no key and need no turning can be read where they lie.
        in_place = positions is None and shape.group == 1
        return unpack(packed) if in_place else split_heads(packed, positions, shape.rope_theta)

    @staticmethod
    def backward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> tuple[Maybe, ...]:
        x, weight, positions = ctx.saved_tensors
        grads = query.contiguous(), key.contiguous(), value.contiguous()
        rows, grad_bias = join_heads(*grads, positions, ctx.theta, ctx.biased)
        grad_x, grad_weight, _ = linear_backward(rows.unflatten(0, x.shape[:2]), x, weight, None, ctx.dtype)
        return grad_x, grad_weight, grad_bias, None, None


def project_heads(x: Tensor, weight: Tensor, bias: Maybe, positions: Tensor, shape: ModelShape) -> tuple[Tensor, ...]:
    """(batch, length, d_model) to queries, keys and values, turned by their positions if the shape says so."""
    turning = positions.contiguous() if shape.positions == "rope" else None
    heads: tuple[Tensor, ...] = _ProjectHeads.apply(x, weight, bias, turning, shape)
    return heads
