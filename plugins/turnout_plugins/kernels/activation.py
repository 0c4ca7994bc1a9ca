"""An MLP's activation of `up + bias`, alone or with the projection after it. A gate's is multiplied by that sum."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from turnout.api import gradient_dtype
from turnout_plugins.kernels.linear import linear, linear_backward, torch_backward
from turnout_plugins.kernels.op import op

KINDS = {"gelu": 0, "gelu_tanh": 1, "swiglu": 2, "relu2": 3, "geglu": 4}
"""As csrc/common/activation.h numbers them."""


def require_gate(gate: Tensor | None, kind: int) -> None:
    if (gate is None) == (kind in (KINDS["swiglu"], KINDS["geglu"])):
        raise ValueError("SwiGLU and GeGLU take a gate, and no other activation does")


@op("activate(Tensor up, Tensor? gate, Tensor? bias, int kind) -> Tensor")
def activate(up: Tensor, gate: Tensor | None, bias: Tensor | None, kind: int) -> Tensor:
    """The activation of (..., width) inputs."""
    return torch.empty_like(up)


@op(
    "activate_backward(Tensor grad, Tensor up, Tensor? gate, Tensor? bias, int kind, Tensor(a!)? hidden, "
    "Tensor(b!) grad_up, Tensor(c!)? grad_gate, Tensor(d!)? grad_bias) -> ()"
)
def activate_backward(
    grad: Tensor,
    up: Tensor,
    gate: Tensor | None,
    bias: Tensor | None,
    kind: int,
    hidden: Tensor | None,
    grad_up: Tensor,
    grad_gate: Tensor | None,
    grad_bias: Tensor | None,
) -> None:
    """Fill the gradients, and `hidden` with the activation. `grad_up` may be `grad` itself."""


def _like(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else torch.empty_like(tensor)


class Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, up: Tensor, gate: Tensor | None, kind: int) -> Tensor:
        ctx.kind = kind
        ctx.save_for_backward(up, gate)
        return activate(up, gate, None, kind)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        up, gate = ctx.saved_tensors
        grad_up, grad_gate = torch.empty_like(up), _like(gate)
        activate_backward(grad.contiguous(), up, gate, None, ctx.kind, None, grad_up, grad_gate, None)
        return grad_up, grad_gate, None


class ActivateAndProject(torch.autograd.Function):
    """The activation is not kept for the backward pass, whose kernel computes it again."""

    @staticmethod
    def forward(
        ctx: Any,
        up: Tensor,
        gate: Tensor | None,
        up_bias: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        kind: int,
        tiled: bool,
    ) -> Tensor:
        ctx.kind, ctx.tiled, ctx.dtype = kind, tiled, gradient_dtype(weight)
        ctx.learns, ctx.biased = weight.requires_grad, bias is not None and bias.requires_grad
        ctx.save_for_backward(up, gate, up_bias, weight)
        hidden = activate(up, gate, up_bias, kind)
        return linear(hidden, weight, bias) if tiled else F.linear(hidden, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (up, gate, up_bias, weight), grad = ctx.saved_tensors, grad.contiguous()
        backward = linear_backward if ctx.tiled else torch_backward
        grad_up, _, grad_bias = backward(grad, None, weight, ctx.biased, ctx.dtype)
        assert grad_up is not None
        hidden, grad_gate, grad_up_bias = _like(up if ctx.learns else None), _like(gate), _like(up_bias)
        activate_backward(grad_up, up, gate, up_bias, ctx.kind, hidden, grad_up, grad_gate, grad_up_bias)
        grad_weight = backward(grad, hidden, None, False, ctx.dtype)[1] if ctx.learns else None
        return grad_up, grad_gate, grad_up_bias, grad_weight, grad_bias, None, None
