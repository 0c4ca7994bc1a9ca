"""Projections of grouped rows, and a whole mixture of MLPs, on the CPU's tile. Weights are (experts, outputs, inputs).

As for a dense projection, a weight's gradient is written straight in the dtype in which autograd keeps it.
"""

from typing import Any

import torch
from torch import Tensor

from turnout.api import gradient_dtype
from turnout_plugins.kernels.norm import Maybe
from turnout_plugins.kernels.op import op
from turnout_plugins.kernels.routing import require_pairs

Mixed = tuple[Tensor, Tensor, Maybe]
"""The tokens' outputs, and the rows' outputs of `up` and of any `gate`."""


@op("grouped_linear(Tensor rows, Tensor weight, Tensor ends) -> Tensor")
def grouped_linear(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """`Kernels.grouped_linear`, in one dtype."""
    return rows.new_empty((len(rows), weight.shape[1]))


@op(
    "grouped_linear_backward(Tensor grad, Tensor? rows, Tensor weight, Tensor ends, Tensor(a!)? grad_rows, "
    "Tensor(b!)? grad_weight) -> ()"
)
def grouped_linear_backward(
    grad: Tensor, rows: Maybe, weight: Tensor, ends: Tensor, grad_rows: Maybe, grad_weight: Maybe
) -> None:
    """Fill the gradients that are given. That of the weight needs `rows`."""


@op("experts(Tensor x, Tensor? weights, Tensor[] groups, Tensor?[] matrices, int kind) -> (Tensor, Tensor, Tensor?)")
def experts(x: Tensor, weights: Maybe, groups: list[Tensor], matrices: list[Maybe], kind: int) -> Mixed:
    """`Kernels.experts`, with fp32 `weights` and all else in one dtype."""
    (up, gate, _), places = matrices, groups[2]
    assert up is not None
    require_pairs(len(x), places, weights)
    ups = x.new_empty((places.numel(), up.shape[1]))
    return torch.empty_like(x), ups, None if gate is None else torch.empty_like(ups)


@op(
    "experts_backward(Tensor grad, Tensor x, Tensor? weights, Tensor[] groups, Tensor?[] matrices, int kind, "
    "Tensor ups, Tensor? gates, Tensor(a!)? grad_up, Tensor(b!)? grad_gate, Tensor(c!)? grad_down) -> (Tensor, Tensor?)"
)
def experts_backward(
    grad: Tensor,
    x: Tensor,
    weights: Maybe,
    groups: list[Tensor],
    matrices: list[Maybe],
    kind: int,
    ups: Tensor,
    gates: Maybe,
    grad_up: Maybe,
    grad_gate: Maybe,
    grad_down: Maybe,
) -> tuple[Tensor, Maybe]:
    """The gradients of `x` and of any `weights`. Those of the matrices are filled where they are given."""
    return torch.empty_like(x), None if weights is None else torch.empty_like(weights)


def _learning_dtype(weight: Maybe) -> torch.dtype | None:
    return gradient_dtype(weight) if weight is not None and weight.requires_grad else None


def _empty(like: Maybe, dtype: torch.dtype | None) -> Maybe:
    return None if like is None or dtype is None else torch.empty_like(like, dtype=dtype)


class ProjectGroups(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        ctx.dtype = _learning_dtype(weight)
        ctx.save_for_backward(rows if weight.requires_grad else None, weight, ends)
        return grouped_linear(rows, weight, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Maybe, ...]:
        rows, weight, ends = ctx.saved_tensors
        grad_rows = grad.new_empty((len(grad), weight.shape[2])) if ctx.needs_input_grad[0] else None
        grad_weight = _empty(weight, ctx.dtype)
        grouped_linear_backward(grad.contiguous(), rows, weight, ends, grad_rows, grad_weight)
        return grad_rows, grad_weight, None


class Mix(torch.autograd.Function):
    """It keeps what a dense MLP of the active width would: the tokens, and the outputs of `up` and `gate`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Maybe, up: Tensor, gate: Maybe, down: Tensor, groups: list[Tensor], kind: int
    ) -> Tensor:
        out, ups, gates = experts(x, weights, groups, [up, gate, down], kind)
        ctx.kind, ctx.dtypes = kind, [_learning_dtype(matrix) for matrix in (up, gate, down)]
        ctx.save_for_backward(x, weights, up, gate, down, ups, gates, *groups)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Maybe, ...]:
        x, weights, up, gate, down, ups, gates, *groups = ctx.saved_tensors
        matrices = [up, gate, down]
        grads = [_empty(matrix, dtype) for matrix, dtype in zip(matrices, ctx.dtypes, strict=True)]
        inputs = experts_backward(grad.contiguous(), x, weights, groups, matrices, ctx.kind, ups, gates, *grads)
        return *inputs, *grads, None, None
