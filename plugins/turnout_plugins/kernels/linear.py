"""Matrix products, on Turnout's own tile where that is faster than PyTorch's and otherwise on PyTorch's."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from turnout_plugins.kernels.op import op

reference = F.linear


@op("product(Tensor left, Tensor right, Tensor? bias) -> Tensor")
def product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    """`left @ right + bias`. Either matrix may be the transpose of a contiguous one."""
    return left.new_empty((left.shape[0], right.shape[1]))


@product.composed
def product_reference(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    return torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)


@op("accumulate_product(Tensor(a!) total, Tensor left, Tensor right) -> ()")
def accumulate_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, where `total` may be fp32 for 16-bit matrices."""


@accumulate_product.composed
def accumulate_reference(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right


@op("column_sums(Tensor x) -> Tensor")
def column_sums(x: Tensor) -> Tensor:
    """(rows, width) to (width,), added up in fp32."""
    return x.new_empty(x.shape[1])


@op("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """(..., inputs) to (..., outputs), with an (outputs, inputs) weight of the same dtype."""
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


@linear.composed
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return product(x.flatten(0, -2), weight.T, bias).view(*x.shape[:-1], weight.shape[0])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, bias = ctx.saved_tensors
    rows = grad.contiguous().flatten(0, -2)
    grad_x, grad_weight = product(rows, weight, None), product(rows.T, x.flatten(0, -2), None)
    return grad_x.view_as(x), grad_weight, None if bias is None else column_sums(rows)


linear.differentiable(_save, _backward)
