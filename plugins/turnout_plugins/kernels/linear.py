"""Matrix products, on Turnout's own tile where that is faster than PyTorch's and otherwise on PyTorch's."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from turnout_plugins.kernels.op import op

Maybe = Tensor | None

reference = F.linear


def gradient_dtype(weight: Tensor) -> torch.dtype:
    """The dtype in which autograd keeps a weight's gradient. A product that writes it so saves a cast."""
    return (weight.is_leaf and weight.grad_dtype) or weight.dtype


@op("product(Tensor left, Tensor right, ScalarType dtype) -> Tensor")
def product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """`left @ right`, in their dtype or in fp32. Either may be the transpose of a contiguous matrix."""
    return left.new_empty((left.shape[0], right.shape[1]), dtype=dtype)


@product.composed
def product_reference(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    if left.is_cuda and dtype == torch.float32 != left.dtype:
        return torch.mm(left, right, out_dtype=dtype)
    return torch.mm(left, right).to(dtype)


@op("product_into(Tensor left, Tensor right, Tensor(a!) out, bool add) -> ()")
def product_into(left: Tensor, right: Tensor, out: Tensor, add: bool) -> None:
    """`out = left @ right`, or with `add`, `out += left @ right`, where `out` is fp32 for 16-bit matrices."""


@product_into.composed
def product_into_reference(left: Tensor, right: Tensor, out: Tensor, add: bool) -> None:
    if not add:
        torch.mm(left, right, out=out)
    elif out.dtype == left.dtype:
        out.addmm_(left, right)
    elif out.is_cuda:
        torch.addmm(out, left, right, out_dtype=out.dtype, out=out)
    else:
        out += left @ right


@op("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
def linear(x: Tensor, weight: Tensor, bias: Maybe) -> Tensor:
    """(..., inputs) to (..., outputs), with an (outputs, inputs) weight of the same dtype."""
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


linear.composed(reference)


@op(
    "linear_backward(Tensor grad, Tensor x, Tensor weight, Tensor? bias, ScalarType dtype) -> (Tensor, Tensor, Tensor?)"
)
def linear_backward(grad: Tensor, x: Tensor, weight: Tensor, bias: Maybe, dtype: torch.dtype) -> tuple[Maybe, ...]:
    """The gradients of `x`, and in `dtype` of `weight` and `bias`."""
    grad_bias = None if bias is None else torch.empty_like(bias, dtype=dtype)
    return torch.empty_like(x), torch.empty_like(weight, dtype=dtype), grad_bias


@linear_backward.composed
def _linear_backward(grad: Tensor, x: Tensor, weight: Tensor, bias: Maybe, dtype: torch.dtype) -> tuple[Maybe, ...]:
    rows = grad.flatten(0, -2)
    grad_bias = None if bias is None else rows.sum(0, dtype=dtype)
    return grad @ weight, product(rows.T, x.flatten(0, -2), dtype), grad_bias


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.dtype = gradient_dtype(inputs[1])
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> Any:
    return linear_backward(grad.contiguous(), *ctx.saved_tensors, ctx.dtype)


linear.differentiable(_save, _backward)
