"""Choosing each token's experts, sorting the choices, and moving between tokens and the rows of the groups."""

from typing import Any

import torch
from torch import Tensor

from turnout_plugins.kernels.op import op

Routed = tuple[Tensor, Tensor, Tensor, Tensor]
"""The fields of a `Routing`."""
Sorted = tuple[Tensor, Tensor, Tensor]
"""The fields of a `Groups`."""


@op(
    "route(Tensor logits, Tensor? bias, int active, bool sigmoid, bool renormalize) -> (Tensor, Tensor, Tensor, Tensor)"
)
def route(logits: Tensor, bias: Tensor | None, active: int, sigmoid: bool, renormalize: bool) -> Routed:
    """`Kernels.route`, with both tensors in fp32."""
    *tokens, experts = logits.shape
    if not 0 < active <= experts or (bias is not None and bias.shape != (experts,)):
        raise ValueError(f"route chooses some of {experts} experts, and takes a bias for each")
    chosen = logits.new_empty((*tokens, active), dtype=torch.int64)
    return chosen, logits.new_empty(chosen.shape), torch.empty_like(logits), logits.new_empty(tokens)


@op("route_backward(Tensor logits, Tensor[] routed, Tensor[] grads, bool sigmoid, bool renormalize) -> Tensor")
def route_backward(
    logits: Tensor, routed: list[Tensor], grads: list[Tensor], sigmoid: bool, renormalize: bool
) -> Tensor:
    """The logits' gradient, from the outputs of `route` and the gradients of the last three."""
    return torch.empty_like(logits)


@op("group(Tensor chosen, int experts) -> (Tensor, Tensor, Tensor)")
def group(chosen: Tensor, experts: int) -> Sorted:
    """`Kernels.group`, of int64 numbers."""
    return chosen.new_empty(experts), chosen.new_empty(chosen.numel()), torch.empty_like(chosen)


@op("spread(Tensor tokens, Tensor places, Tensor? weights, Tensor? others, ScalarType dtype) -> (Tensor, Tensor?)")
def spread(
    tokens: Tensor, places: Tensor, weights: Tensor | None, others: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """Each pair's row, which is its token times any fp32 weight, and the token's dot product with that of `others`."""
    rows = tokens.new_empty((places.numel(), tokens.shape[1]), dtype=dtype)
    require_pairs(len(tokens), places, weights)
    return rows, None if others is None else tokens.new_empty(places.shape, dtype=torch.float32)


@op("combine(Tensor rows, Tensor places, Tensor? weights, ScalarType dtype) -> Tensor")
def combine(rows: Tensor, places: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Each token's sum of its rows, times any fp32 weights."""
    require_pairs(len(rows) // places.shape[1], places, weights)
    return rows.new_empty((len(places), rows.shape[1]), dtype=dtype)


def require_pairs(tokens: int, places: Tensor, weights: Tensor | None) -> None:
    """Kernels do not broadcast, and would read past a smaller tensor."""
    if len(places) != tokens or (weights is not None and weights.shape != places.shape):
        raise ValueError(f"groups of {list(places.shape)} pairs do not fit {tokens} tokens, or their weights")


class Route(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, bias: Tensor | None, active: int, sigmoid: bool, renormalize: bool) -> Routed:
        routed, ctx.options = route(logits, bias, active, sigmoid, renormalize), (sigmoid, renormalize)
        ctx.mark_non_differentiable(routed[0])
        ctx.save_for_backward(logits, *routed)
        return routed

    @staticmethod
    def backward(ctx: Any, _: Tensor, *grads: Tensor) -> tuple[Tensor | None, ...]:
        logits, *routed = ctx.saved_tensors
        grad = route_backward(logits, routed, [each.contiguous() for each in grads], *ctx.options)
        return grad, None, None, None, None


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, places: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.dtype = tokens.dtype
        ctx.save_for_backward(places)
        return spread(tokens, places, None, None, dtype)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return combine(grad.contiguous(), ctx.saved_tensors[0], None, ctx.dtype), None, None


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
        ctx.save_for_backward(places, weights, rows if weights is not None and weights.requires_grad else None)
        return combine(rows, places, weights, rows.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        places, weights, rows = ctx.saved_tensors
        grad_rows, grad_weights = spread(grad.contiguous(), places, weights, rows, grad.dtype)
        return grad_rows, None, grad_weights
