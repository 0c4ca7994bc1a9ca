"""A projection plus a low-rank update, in six thin matmuls and no other pass over an activation.

Thin matmuls are bound by memory, so a sum of two full-width tensors would cost as much as they do. Here the update is
accumulated into the projection's output, and its gradient into that of the projection's input.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from turnout.api import Kernels, gradient_dtype


def add_low_rank(
    kernels: Kernels,
    project: Callable[[Tensor], Tensor],
    x: Tensor,
    dropped: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float,
) -> Tensor:
    """`project(x) + scale * dropped @ a.T @ b.T`, where `dropped` is `x` itself or `x` after dropout."""
    if torch.compiler.is_compiling():
        return project(x) + F.linear(F.linear(dropped, a) * scale, b)
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    with torch.autocast(device, enabled=False):
        passed, thin = _Down.apply(dropped.to(dtype).contiguous(), a, scale, kernels)
    out = project(passed if dropped is x else x)
    with torch.autocast(device, enabled=False):
        updated: Tensor = _Up.apply(out.contiguous(), thin, b, kernels)
    return updated


def _rows(x: Tensor) -> Tensor:
    return x.view(-1, x.shape[-1])


def _matmul(kernels: Kernels, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    out = left.new_empty((len(left), right.shape[1]), dtype=dtype)
    kernels.matmul(left, right, out)
    return out


class _Down(torch.autograd.Function):
    """Gives `x` to project, and `scale * x @ a.T`. So the backward pass gets the projection's gradient to add to."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, scale: float, kernels: Kernels) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.kernels, ctx.scale, ctx.dtype = kernels, scale, torch.promote_types(gradient_dtype(a), x.dtype)
        passed, a = x.detach(), a.to(x.dtype)
        ctx.save_for_backward(x, a)
        if not ctx.needs_input_grad[0]:
            ctx.mark_non_differentiable(passed)
        return passed, _matmul(kernels, _rows(x), a.T, x.dtype).mul_(scale)

    @staticmethod
    def backward(ctx: Any, grad_x: Tensor | None, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, a), grad = ctx.saved_tensors, grad * ctx.scale
        if grad_x is not None:
            grad_x = grad_x.contiguous()
            ctx.kernels.matmul(grad, a, _rows(grad_x), add=True)
        elif ctx.needs_input_grad[0]:
            grad_x = _matmul(ctx.kernels, grad, a, x.dtype).view(x.shape)
        grad_a = _matmul(ctx.kernels, grad.T, _rows(x), ctx.dtype) if ctx.needs_input_grad[1] else None
        return grad_x, grad_a, None, None


class _Up(torch.autograd.Function):
    """Adds `thin @ b.T` to a projection's output in place. No backward pass needs that output's old values."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, thin: Tensor, b: Tensor, kernels: Kernels) -> Tensor:
        ctx.kernels, ctx.dtype = kernels, torch.promote_types(gradient_dtype(b), thin.dtype)
        out, b = out.detach(), b.to(thin.dtype)
        ctx.save_for_backward(thin, b)
        kernels.matmul(thin, b.T, _rows(out), add=True)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (thin, b), grad = ctx.saved_tensors, grad.contiguous()
        grad_b = None
        if ctx.needs_input_grad[2]:  # As its transpose, whose rows are long enough to fill a CPU's vectors.
            grad_b = _matmul(ctx.kernels, thin.T, _rows(grad), ctx.dtype).T.contiguous()
        return grad, _matmul(ctx.kernels, _rows(grad), b, thin.dtype), grad_b, None
