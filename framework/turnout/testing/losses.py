"""Checks of a loss. They leave its mathematics open: it need not be plain cross-entropy."""

import torch
from torch import Tensor

from turnout.base.errors import UserError
from turnout.contracts.batch import IGNORE
from turnout.contracts.block import Output
from turnout.contracts.loss import Head, LossBuilder, soft_cap
from turnout.contracts.precision import Precision
from turnout.testing.fixtures import SHAPES, TOLERANCE, NotChecked, Violation, expect, noise, reference, relative_error
from turnout.testing.lab import Lab
from turnout.testing.trial import Trial

_TOKENS, _WIDTH, _SIZE, _ROWS = 20, 24, 50, 64
_HIDDEN, _WEIGHT = noise(_TOKENS, _WIDTH, seed=1), noise(_ROWS, _WIDTH, seed=2)
_LABELS = 7 * torch.arange(_TOKENS) % _SIZE
_ONE_HOT = torch.eye(_TOKENS, _WIDTH)
"""Hidden states for which each logit is one element of the weights, with no rounding."""


def is_a_sum_over_real_tokens(builder: LossBuilder, lab: Lab) -> None:
    """It is a sum over the tokens that have a label."""
    whole = _evaluate(builder, lab)
    for count in (7, 0):
        first = torch.arange(_TOKENS) < count
        parts = [_evaluate(builder, lab, labels=_LABELS.masked_fill(left_out, IGNORE)) for left_out in (first, ~first)]
        expect(
            _agree([a + b for a, b in zip(*parts, strict=True)], whole),
            "The results for two parts of the labels do not add up to that for all. Return a sum, not a mean, "
            "and count nothing for a label of IGNORE, even if no other label is left.",
        )


def gives_terms_token_by_token(builder: LossBuilder, lab: Lab) -> None:
    """Each named term has a value for each token, which depends on no other token."""
    loss = lab.resolve("loss", builder).build()
    whole, part = (
        loss(_HIDDEN[:count].clone().requires_grad_(), Head(_WEIGHT, _SIZE), _LABELS[:count], torch.ones(()))
        for count in (_TOKENS, 7)
    )
    of_part = _terms(part)
    for name, values in _terms(whole).items():
        expect(
            values.shape == (_TOKENS,),
            f"For {_TOKENS} tokens, the term '{name}' has the shape {list(values.shape)}. Give one value a token, and "
            "leave the sum to the core, so that neither the mesh nor the micro-batch can change it.",
        )
        expect(
            relative_error(of_part[name], values[:7]) < TOLERANCE,
            f"A token's '{name}' depends on the other tokens, so train.micro_batch would change the run. "
            "Do not divide by their count: the core does that.",
        )


def ignores_padding(builder: LossBuilder, lab: Lab) -> None:
    """The padded rows of the output projection take no part."""
    other = torch.cat([_WEIGHT[:_SIZE], _WEIGHT[_SIZE:] + 1])
    expect(
        _agree(_evaluate(builder, lab, weight=other), _evaluate(builder, lab)),
        "Rows from head.size on changed the result. Leave them out of the softmax, as head.logits does.",
    )


def follows_the_gradient_that_arrives(builder: LossBuilder, lab: Lab) -> None:
    """Its gradients are right whichever gradient it was told to expect."""
    expect(
        _agree(_evaluate(builder, lab, expected=8.0), _evaluate(builder, lab)),
        "The gradients follow the `grad` argument, and not the gradient that arrives in the backward pass.",
    )


def computes_in_fp32(builder: LossBuilder, lab: Lab) -> None:
    """From bf16 logits on, it computes in fp32."""
    weight = _WEIGHT.bfloat16()
    narrow = _evaluate(builder, lab, _ONE_HOT.bfloat16(), weight)[0]
    error = relative_error(narrow, _evaluate(builder, lab, _ONE_HOT, weight.float())[0])
    expect(
        narrow.dtype == torch.float32 and error < TOLERANCE,
        f"From the same logits in bf16 it gives a {narrow.dtype} loss that is {error:.1e} away. Cast the logits to "
        "fp32 before the softmax and the sum, as head.logits does.",
    )


def applies_the_cap_if_it_says_so(builder: LossBuilder, lab: Lab) -> None:
    """If it sets `applies_cap`, it caps the logits."""
    if not builder.applies_cap:
        return
    weight = _WEIGHT.clone().requires_grad_()
    capped = soft_cap(weight, 1.5)
    loss, _, grad = _evaluate(builder, lab, _ONE_HOT, capped.detach())
    found, _, found_grad = _evaluate(builder, lab, _ONE_HOT, cap=1.5)
    expect(
        _agree([found, found_grad], [loss, *torch.autograd.grad(capped, weight, grad)]),
        "It sets applies_cap, but its loss or gradient is not that of the capped logits. Take them from "
        "head.logits(hidden), or set `applies_cap = False`.",
    )


def serves_a_divided_vocabulary(builder: LossBuilder, lab: Lab) -> None:
    """Two tensor-parallel ranks, with half of the vocabulary each, give one process's loss, terms and gradients."""
    loss = lab.resolve("loss", builder).build()
    try:
        loss(_HIDDEN, Head(_WEIGHT, _SIZE, merge=lambda lse: lse), _LABELS, None)
    except UserError as error:
        raise NotChecked(f"it refuses, and says: {error}") from error
    lab.on_ranks(2, _compare_divided, builder)


def _compare_divided(builder: LossBuilder, lab: Lab) -> None:
    advice = (
        "Under mesh.tp a rank has the vocabulary's rows from head.first_id on. Pass their logsumexp through "
        "head.merge, and count only the labels among them. Or raise UserError if head.merge is not None."
    )
    try:
        Trial(reference("mesh.tp=2").mesh.options, SHAPES[1], lab, loss=builder).compare(advice)
    except (IndexError, RuntimeError) as error:
        raise Violation(f"It raised {type(error).__name__}: {error} {advice}") from error


def _evaluate(
    builder: LossBuilder,
    lab: Lab,
    hidden: Tensor = _HIDDEN,
    weight: Tensor = _WEIGHT,
    labels: Tensor = _LABELS,
    *,
    cap: float | None = None,
    expected: float = 1.0,
) -> list[Tensor]:
    """The loss and both of its gradients."""
    loss = lab.resolve("loss", builder, Precision(compute=hidden.dtype)).build()
    hidden, weight = hidden.clone().requires_grad_(), weight.clone().requires_grad_()
    returned = loss(hidden, Head(weight, _SIZE, cap=cap), labels, torch.tensor(expected))
    total = returned.x if isinstance(returned, Output) else returned
    expect(total.ndim == 0, f"The loss has the shape {list(total.shape)}. Return the sum over the tokens.")
    return [total, *torch.autograd.grad(total, (hidden, weight))]


def _terms(returned: Tensor | Output) -> dict[str, Tensor]:
    terms = {**(returned.losses or {}), **(returned.figures or {})} if isinstance(returned, Output) else {}
    return {name: term for name, term in terms.items() if isinstance(term, Tensor)}


def _agree(these: list[Tensor], those: list[Tensor]) -> bool:
    return all(relative_error(a, b) < TOLERANCE for a, b in zip(these, those, strict=True))


CHECKS = (
    is_a_sum_over_real_tokens,
    gives_terms_token_by_token,
    ignores_padding,
    follows_the_gradient_that_arrives,
    computes_in_fp32,
    applies_the_cap_if_it_says_so,
    serves_a_divided_vocabulary,
)
