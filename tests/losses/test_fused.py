"""The fused loss against the plain one, and against float64."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.models import relative_error
from turnout.api import IGNORE, Head, Precision
from turnout.base.hardware import find_device
from turnout.registry.kernels import resolve
from turnout_plugins.losses.fused import FusedCrossEntropy
from turnout_plugins.losses.plain import cross_entropy

EITHER = pytest.mark.parametrize("kernels", ["native", "reference"])


def fused(kernels, dtype=torch.float32):
    """It takes 64 tokens at a time, so that small inputs have several chunks."""
    loss = resolve("loss", FusedCrossEntropy(kernels=kernels), find_device("cpu"), Precision(dtype)).build()
    return replace(loss, most_logits=2**12)


def inputs(tokens=150, width=100, size=257):
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(rows, width, generator=generator) for rows in (tokens, size + -size % 64))
    labels = torch.randint(size, (tokens,), generator=generator)
    labels[::7] = IGNORE
    return hidden, weight * width**-0.5, size, labels


def evaluate(loss, hidden, weight, size, labels, dtype=torch.float32, hint=0.25, arrives=0.25, **head):
    hidden, weight = (part.to(dtype, copy=True).requires_grad_() for part in (hidden, weight))
    total = loss(hidden, Head(weight, size, **head), labels, None if hint is None else torch.tensor(hint))
    return total, *torch.autograd.grad(total * arrives, (hidden, weight))


def errors(actual, expected):
    return [relative_error(a, e, floor=1e-12) for a, e in zip(actual, expected, strict=True)]


@EITHER
@pytest.mark.parametrize("hint", [0.25, 3.0, 0.0, None])
def test_fp32_agrees_with_the_plain_loss_whatever_gradient_was_expected(kernels, hint):
    ours = evaluate(fused(kernels), *inputs(), hint=hint)
    assert max(errors(ours, evaluate(cross_entropy, *inputs()))) < 1e-5
    assert not ours[2][257:].any()


@EITHER
def test_bf16_is_as_close_to_float64_as_the_plain_loss(kernels):
    exact, dtype = evaluate(cross_entropy, *inputs(), torch.float64), torch.bfloat16
    ours, plain = (errors(evaluate(loss, *inputs(), dtype), exact) for loss in (fused(kernels, dtype), cross_entropy))
    assert all(a <= 1.5 * b for a, b in zip(ours, plain, strict=True))


def test_fp16_gradients_do_not_underflow_with_a_large_vocabulary_and_divisor():
    case, scale = inputs(tokens=70, width=8, size=50_000), 2**16 / 500_000
    exact = evaluate(cross_entropy, *case, torch.float64, arrives=scale)
    ours, plain = (
        errors(evaluate(loss, *case, torch.float16, hint=scale, arrives=scale), exact)
        for loss in (fused("auto", torch.float16), cross_entropy)
    )
    assert all(a <= 1.5 * b and a < 0.01 for a, b in zip(ours[1:], plain[1:], strict=True))


@EITHER
def test_the_parts_of_a_divided_head_add_up_to_the_whole(kernels):
    hidden, weight, size, labels = inputs()
    whole, lse = evaluate(cross_entropy, hidden, weight, size, labels), (hidden @ weight[:size].T).logsumexp(1)
    parts = []
    for first, last in ((0, 100), (100, size)):
        others = torch.cat([weight[:first], weight[last:size]])
        rest, merged = iter((hidden @ others.T).logsumexp(1).split(64)), []

        def merge(own, rest=rest, merged=merged):
            merged.append(torch.logaddexp(own, next(rest)))
            return merged[-1]

        parts.append(
            evaluate(fused(kernels), hidden, weight[first:], last - first, labels, first_id=first, merge=merge)
        )
        assert relative_error(torch.cat(merged), lse) < 1e-6
    (loss_a, hidden_a, weight_a), (loss_b, hidden_b, weight_b) = parts
    assert max(errors((loss_a + loss_b, hidden_a + hidden_b, torch.cat([weight_a[:100], weight_b])), whole)) < 1e-5


@EITHER
def test_tokens_without_labels_give_zeros(kernels):
    hidden, weight, size, labels = inputs()
    assert not any(
        part.any() for part in evaluate(fused(kernels), hidden, weight, size, torch.full_like(labels, IGNORE))
    )


@EITHER
def test_it_never_holds_all_the_logits(kernels):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    case, loss = inputs(tokens=640, width=4), fused(kernels)
    with Largest() as largest:
        evaluate(loss, *case)
    assert largest.elements == 64 * 320
