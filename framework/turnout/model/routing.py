"""The values that pass between a router and its experts, and PyTorch's grouped matmul at any size."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from turnout.model.functions import gradient_dtype, matmul_dtype

Scoring = Literal["softmax", "sigmoid"]

_ALIGNMENT = 8
"""`F.grouped_mm` takes rows of whole 16-byte words."""


class Routing(NamedTuple):
    """What a router's (..., experts) logits come to. All but `chosen` is fp32, and differentiable."""

    chosen: Tensor
    """(..., active) int64: each token's experts, the best first. Of equals, the lower number wins."""
    weights: Tensor
    """(..., active): their scores."""
    shares: Tensor
    """(..., experts): all scores, divided by their sum."""
    lse: Tensor
    """(...): the logsumexp of the logits."""


class Groups(NamedTuple):
    """A row for each pair of a token and one of its experts, sorted by expert and then by token. All are int64."""

    ends: Tensor
    """(experts,): where each expert's rows end."""
    pairs: Tensor
    """(tokens * active,): each row's pair, as `token * active + choice`."""
    places: Tensor
    """(tokens, active): each pair's row."""


class ExpertWeights(NamedTuple):
    """Each is (experts, outputs, inputs)."""

    up: Tensor
    gate: Tensor | None
    down: Tensor


def group_sizes(ends: Tensor) -> Tensor:
    """How many rows each expert has."""
    return ends.diff(prepend=ends.new_zeros(1))


def grouped_linear(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """The reference of `Kernels.grouped_linear`."""
    if rows.dtype == torch.float64:  # For tests: the grouped matmul has no such dtype.
        return torch.cat([F.linear(*pair) for pair in zip(rows.tensor_split(ends[:-1].cpu()), weight, strict=True)])
    dtype = matmul_dtype(rows)
    (_, outputs, inputs), rows, weight = weight.shape, rows.to(dtype), weight.to(dtype)
    if inputs % _ALIGNMENT or outputs % _ALIGNMENT:
        rows = F.pad(rows, (0, -inputs % _ALIGNMENT))
        weight = F.pad(weight, (0, -inputs % _ALIGNMENT, 0, -outputs % _ALIGNMENT))
    out: Tensor = _GroupedLinear.apply(rows.contiguous(), weight.contiguous(), ends.int())
    return out[:, :outputs] if outputs % _ALIGNMENT else out


class _GroupedLinear(torch.autograd.Function):
    """PyTorch's own backward pass refuses a gradient that is not contiguous, and keeps what a frozen weight spares."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        ctx.dtype = gradient_dtype(weight)
        ctx.save_for_backward(rows if weight.requires_grad else None, weight if rows.requires_grad else None, ends)
        return _grouped_mm(rows, weight.mT, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight, ends), grad, grad_weight = ctx.saved_tensors, grad.contiguous(), None
        if rows is not None:
            # Nothing promises what is written for an expert without rows.
            idle = (group_sizes(ends) == 0)[:, None, None]
            grad_weight = _grouped_mm(grad.T, rows, ends).masked_fill_(idle, 0).to(ctx.dtype)
        return None if weight is None else _grouped_mm(grad, weight, ends), grad_weight, None


def _grouped_mm(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    if left.numel():
        return F.grouped_mm(left, right, offs=ends)
    # A rank may be sent no token at all, and a GPU cannot launch an empty grid.
    return left.new_zeros((*[len(ends)] * (right.ndim == 2), len(left), right.shape[-1]))
