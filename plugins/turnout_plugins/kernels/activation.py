"""The second half of an MLP: bias, activation and the projection back to the stream.

With a `gate` the activation is SwiGLU, `silu(gate) * (up + bias)`. Without, it is `gelu(up + bias)`, in its tanh
form if `tanh` is set. The activation is never kept for the backward pass, whose kernel makes it again.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from turnout.api import widen
from turnout_plugins.kernels.linear import gradient_dtype, linear, product
from turnout_plugins.kernels.op import op

Maybe = Tensor | None


def reference(up: Tensor, gate: Maybe, bias: Maybe, tanh: bool, weight: Tensor) -> Tensor:
    biased = up if bias is None else widen(up) + bias
    hidden = F.gelu(biased, approximate="tanh" if tanh else "none") if gate is None else F.silu(gate) * biased
    return F.linear(hidden.to(up.dtype), weight)


@op("activate(Tensor up, Tensor? gate, Tensor? bias, bool tanh) -> Tensor")
def activate(up: Tensor, gate: Maybe, bias: Maybe, tanh: bool) -> Tensor:
    """The activation of (..., width) inputs."""
    return torch.empty_like(up)


@op(
    "activate_backward(Tensor(a!) grad, Tensor up, Tensor? gate, Tensor? bias, bool tanh) -> (Tensor, Tensor?, Tensor?)"
)
def activate_backward(grad: Tensor, up: Tensor, gate: Maybe, bias: Maybe, tanh: bool) -> tuple[Maybe, ...]:
    """The activation, and the gradients of `gate` and `bias`. `grad` becomes that of `up`, in place."""
    return tuple(None if like is None else torch.empty_like(like) for like in (up, gate, bias))


@op("project_activation(Tensor up, Tensor? gate, Tensor? bias, bool tanh, Tensor weight) -> Tensor")
def project_activation(up: Tensor, gate: Maybe, bias: Maybe, tanh: bool, weight: Tensor) -> Tensor:
    """(..., width) inputs and an (outputs, width) weight to (..., outputs)."""
    return up.new_empty((*up.shape[:-1], weight.shape[0]))


@project_activation.composed
def _project(up: Tensor, gate: Maybe, bias: Maybe, tanh: bool, weight: Tensor) -> Any:
    return linear(activate(up, gate, bias, tanh), weight, None)


@op(
    "project_activation_backward(Tensor grad, Tensor up, Tensor? gate, Tensor? bias, bool tanh, Tensor weight, "
    "ScalarType dtype) -> (Tensor, Tensor?, Tensor?, Tensor)"
)
def project_activation_backward(*arguments: Any) -> tuple[Maybe, ...]:
    """The gradients of `up`, `gate` and `bias`, and in `dtype` of `weight`."""
    _, up, gate, bias, _, weight, dtype = arguments
    grads = (None if like is None else torch.empty_like(like) for like in (up, gate, bias))
    return *grads, torch.empty_like(weight, dtype=dtype)


@project_activation_backward.composed
def _project_backward(*arguments: Any) -> tuple[Maybe, ...]:
    grad, up, gate, bias, tanh, weight, dtype = arguments
    rows = grad.flatten(0, -2)
    grad_up = product(rows, weight, up.dtype).view_as(up)
    hidden, grad_gate, grad_bias = activate_backward(grad_up, up, gate, bias, tanh)
    return grad_up, grad_gate, grad_bias, product(rows.T, hidden.flatten(0, -2), dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    up, gate, bias, ctx.tanh, weight = inputs
    ctx.dtype = gradient_dtype(weight)
    ctx.save_for_backward(up, gate, bias, weight)


def _backward(ctx: Any, grad: Tensor) -> tuple[Maybe, ...]:
    up, gate, bias, weight = ctx.saved_tensors
    *grads, grad_weight = project_activation_backward(grad.contiguous(), up, gate, bias, ctx.tanh, weight, ctx.dtype)
    return *grads, None, grad_weight


project_activation.differentiable(_save, _backward)
