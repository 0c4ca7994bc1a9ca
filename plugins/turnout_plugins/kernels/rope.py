"""Rotary positions on the queries and keys of a packed projection, (batch, length, kv_heads, group + 2, head_dim)."""

from typing import Any

import torch
from torch import Tensor

from turnout.api import rotary_angles, rotate
from turnout_plugins.kernels.op import op


def reference(qkv: Tensor, positions: Tensor, theta: float, inverse: bool) -> Tensor:
    angles = rotary_angles(positions, qkv.shape[-1], theta)
    turned, values = qkv.split([qkv.shape[3] - 1, 1], dim=3)
    rotated = rotate(turned.flatten(2, 3), -angles if inverse else angles)
    return torch.cat([rotated.view(turned.shape), values], dim=3)


@op("rope(Tensor qkv, Tensor positions, float theta, bool inverse) -> Tensor")
def rope(qkv: Tensor, positions: Tensor, theta: float, inverse: bool) -> Tensor:
    """The projection turned by the angles of its (batch, length) positions, or turned back. Values are copied."""
    return torch.empty_like(qkv)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, positions, ctx.theta, ctx.inverse = inputs
    ctx.save_for_backward(positions)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return rope(grad.contiguous(), *ctx.saved_tensors, ctx.theta, not ctx.inverse), None, None, None


rope.differentiable(_save, _backward)
