"""Checks of a loss. They leave its mathematics open: it need not be plain cross-entropy."""

import torch
from torch import Tensor

from turnout.base.hardware import find_device
from turnout.contracts.batch import IGNORE
from turnout.contracts.loss import Head, LossBuilder
from turnout.contracts.precision import Precision
from turnout.registry.kernels import resolve
from turnout.testing.fixtures import TOLERANCE, expect, relative_error

_TOKENS, _WIDTH, _SIZE, _ROWS = 20, 24, 50, 64


def is_a_sum_over_real_tokens(builder: LossBuilder) -> None:
    """It is a sum over the tokens that have a label."""
    hidden, weight, labels = _inputs()
    first = torch.arange(_TOKENS) < 7
    parts = [_evaluate(builder, hidden, weight, labels.masked_fill(left_out, IGNORE)) for left_out in (first, ~first)]
    expect(
        _agree([a + b for a, b in zip(*parts, strict=True)], _evaluate(builder, hidden, weight, labels)),
        "The results for two parts of the labels do not add up to that for all. Return a sum, not a mean, "
        "and count nothing for a label of IGNORE.",
    )


def ignores_padding(builder: LossBuilder) -> None:
    """The padded rows of the output projection take no part."""
    hidden, weight, labels = _inputs()
    other = torch.cat([weight[:_SIZE], weight[_SIZE:] + 1])
    expect(
        _agree(_evaluate(builder, hidden, other, labels), _evaluate(builder, hidden, weight, labels)),
        "Rows from head.size on changed the result. Leave them out of the softmax.",
    )


def follows_the_gradient_that_arrives(builder: LossBuilder) -> None:
    """Its gradients are right whichever gradient it was told to expect."""
    expect(
        _agree(_evaluate(builder, *_inputs(), expected=8.0), _evaluate(builder, *_inputs())),
        "The gradients follow the `grad` argument, and not the gradient that arrives in the backward pass.",
    )


def _inputs() -> tuple[Tensor, Tensor, Tensor]:
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(rows, _WIDTH, generator=generator) for rows in (_TOKENS, _ROWS))
    return hidden, weight, torch.randint(_SIZE, (_TOKENS,), generator=generator)


def _evaluate(
    builder: LossBuilder, hidden: Tensor, weight: Tensor, labels: Tensor, expected: float = 1
) -> list[Tensor]:
    """The loss and both of its gradients."""
    loss = resolve("loss", builder, find_device("cpu"), Precision()).build()
    hidden, weight = hidden.clone().requires_grad_(), weight.clone().requires_grad_()
    total = loss(hidden, Head(weight, _SIZE), labels, torch.tensor(float(expected)))
    total = total if isinstance(total, Tensor) else total.x
    return [total, *torch.autograd.grad(total, (hidden, weight))]


def _agree(these: list[Tensor], those: list[Tensor]) -> bool:
    return all(relative_error(a, b) < TOLERANCE for a, b in zip(these, those, strict=True))


CHECKS = (is_a_sum_over_real_tokens, ignores_padding, follows_the_gradient_that_arrives)
