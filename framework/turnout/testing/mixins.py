"""Checks of an optimizer mixin."""

import json
import math
from collections.abc import Iterable

import torch

from turnout.contracts.mixin import Mixin, MixinBuilder
from turnout.contracts.precision import Precision
from turnout.testing.fixtures import expect
from turnout.testing.lab import Lab

_NORMS = [*[1.0, math.inf, 2.0, math.nan, math.inf, 1e3, 0.5] * 3, *[1.0] * 2200, math.inf, 1e3, math.inf, 1.0]
"""Gradient norms with overflows, spikes, and a calm stretch long enough for a scale to grow."""


def divides_by_what_it_multiplied(builder: MixinBuilder, lab: Lab) -> None:
    """Gradients are divided by the scale that multiplied the loss, and overflows are skipped."""
    for step, (norm, (multiplied, divided, skipped)) in enumerate(
        zip(_NORMS, _run(_build(builder), _NORMS), strict=True)
    ):
        expect(
            math.isclose(multiplied, divided, rel_tol=1e-6),
            f"At step {step + 1}, pre_backward multiplied by {multiplied} and get_grad_div_scale gave {divided}.",
        )
        expect(skipped or math.isfinite(norm), f"should_skip_step accepted a gradient norm of {norm}.")


def scales_every_backward_pass_once(builder: MixinBuilder, lab: Lab) -> None:
    """Each micro-batch and pipeline stage gets the same scale, and `scales_loss` tells the truth."""
    mixin = _build(builder)
    scale, loss = mixin.get_grad_div_scale(), torch.ones((), requires_grad=True)
    for _ in range(3):
        scaled = mixin.pre_backward(loss)
        expect(
            scaled.requires_grad and math.isclose(torch.autograd.grad(scaled, loss)[0], scale, rel_tol=1e-6),
            f"pre_backward must multiply the gradient by {scale} for every micro-batch of a step. Return the loss "
            "times the scale, undetached, and change the scale only in should_skip_step or pre_zero_grad.",
        )
    expect(
        torch.equal(mixin.pre_backward_by_grad(torch.ones(3), torch.ones(3)), torch.ones(3)),
        "pre_backward_by_grad changes a gradient that the last stage has already scaled. Return it as it is.",
    )
    expect(
        not mixin.scales_loss or any(multiplied != 1 for multiplied, _, _ in _run(mixin, _NORMS)),
        "It sets scales_loss and never scales the loss, so fp16 gradients would underflow. Leave scales_loss unset.",
    )


def recovers_from_overflows(builder: MixinBuilder, lab: Lab) -> None:
    """After overflows, it takes steps again."""
    *_, (multiplied, _, skipped) = _run(_build(builder), _NORMS[:1000])
    expect(
        0 < multiplied < math.inf and not skipped,
        f"Long after its last overflow it has the scale {multiplied} and {'skips' if skipped else 'takes'} a step. "
        "Keep norms that are not finite out of its state.",
    )


def resumes_where_it_was(builder: MixinBuilder, lab: Lab) -> None:
    """A new mixin that is given its saved state goes on exactly as it would have."""
    expected = _run(_build(builder), _NORMS)
    for stop in (2, 5, 19, 700, len(_NORMS) - 3):
        before, after = _build(builder), _build(builder)
        _run(before, _NORMS[:stop])
        state = json.loads(json.dumps(before.state_dict(), allow_nan=False))
        after.load_state_dict(state)
        expect(
            _run(after, _NORMS[stop:]) == expected[stop:],
            f"The mixin loses state on resume: saved after step {stop} as {state}, it later scales or skips otherwise "
            "than one that never stopped. Put every counter in state_dict, and restore each in load_state_dict.",
        )


def _build(builder: MixinBuilder) -> Mixin:
    return builder.build(Precision(compute=torch.float16))


def _run(mixin: Mixin, norms: Iterable[float]) -> list[tuple[float, float, bool]]:
    """Each step's factor on the loss, divisor of the gradients, and skip decision."""
    history = []
    for norm in norms:
        divided, multiplied = mixin.get_grad_div_scale(), float(mixin.pre_backward(torch.ones(())))
        history.append((multiplied, divided, bool(mixin.should_skip_step(torch.tensor(norm)))))
        mixin.pre_zero_grad()
    return history


CHECKS = (divides_by_what_it_multiplied, scales_every_backward_pass_once, recovers_from_overflows, resumes_where_it_was)
