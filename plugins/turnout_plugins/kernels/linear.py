"""Projections. On a CPU they run on Turnout's own tile where that is faster, and otherwise on PyTorch's matmul.

Either way a weight's gradient is written straight in the dtype in which autograd keeps it, and a frozen weight
costs neither that matmul nor the memory of its input.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from turnout.api import gradient_dtype
from turnout_plugins.kernels.op import op

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


@op("matmul(Tensor left, Tensor right, Tensor(a!) out, bool add) -> ()")
def matmul(left: Tensor, right: Tensor, out: Tensor, add: bool) -> None:
    """`Kernels.matmul`. Either matrix may be the transpose of a contiguous one."""


@op("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """(..., inputs) to (..., outputs), with an (outputs, inputs) weight of the same dtype."""
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


@op(
    "linear_backward(Tensor grad, Tensor? x, Tensor? weight, bool biased, ScalarType dtype) "
    "-> (Tensor?, Tensor?, Tensor?)"
)
def linear_backward(
    grad: Tensor, x: Tensor | None, weight: Tensor | None, biased: bool, dtype: torch.dtype
) -> Gradients:
    """The gradient of the input if `weight` is given, that of the weight if `x` is, and that of a bias.

    The last two are in `dtype`.
    """
    outputs = grad.shape[-1]
    return (
        None if weight is None else grad.new_empty((*grad.shape[:-1], weight.shape[1])),
        None if x is None else grad.new_empty((outputs, x.shape[-1]), dtype=dtype),
        grad.new_empty(outputs, dtype=dtype) if biased else None,
    )


def torch_backward(
    grad: Tensor, x: Tensor | None, weight: Tensor | None, biased: bool, dtype: torch.dtype
) -> Gradients:
    """`linear_backward` on PyTorch's matmul."""
    rows, grad_weight = grad.reshape(-1, grad.shape[-1]), None
    if x is not None:
        x = x.reshape(-1, x.shape[-1])
        grad_weight = torch.mm(rows.T, x, out_dtype=dtype) if x.is_cuda and dtype != x.dtype else (rows.T @ x).to(dtype)
    return None if weight is None else grad @ weight, grad_weight, rows.sum(0, dtype=dtype) if biased else None


class Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, tiled: bool) -> Tensor:
        ctx.tiled, ctx.dtype = tiled, gradient_dtype(weight)
        ctx.biased = bias is not None and bias.requires_grad
        ctx.save_for_backward(x if weight.requires_grad else None, weight if x.requires_grad else None)
        return linear(x, weight, bias) if tiled else F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), backward = ctx.saved_tensors, linear_backward if ctx.tiled else torch_backward
        return *backward(grad.contiguous(), x, weight, ctx.biased, ctx.dtype), None
