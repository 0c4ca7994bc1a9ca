"""The CUDA kernels of routing against their references. A GPU and the host run the same checks."""

from functools import partial

import torch

from tests.support.cuda_cases import BF16, FP16, FP32, assert_close, random
from tests.support.kernels import CUDA, REFERENCE


def assert_same(call, arguments, dtype):
    def run(kernels, cast):
        inputs = [cast(x).detach().requires_grad_() for x in arguments]
        out = call(kernels, *inputs)
        return out, *torch.autograd.grad(out, inputs, random(out.device, seed=1)(dtype, *out.shape).to(out.dtype))

    assert_close(run(CUDA, lambda x: x), run(REFERENCE, torch.Tensor.double), dtype)


def check_route(device, experts, active, scoring, renormalize, biased, tokens=70):
    draw = random(device)
    bias = draw(FP32, experts) / experts if biased else None

    def call(kernels, logits):
        chosen, *rest = kernels.route(logits, active, scoring, renormalize, bias)
        assert chosen.equal(CUDA.route(logits.float(), active, scoring, renormalize, bias).chosen)
        return torch.cat([each.view(tokens, -1) for each in rest], dim=1)

    assert_same(call, [2 * draw(FP32, tokens, experts)], FP32)


def choices(device, tokens, experts, active):
    """The last expert is idle, and the first are the busiest."""
    generator = torch.Generator(device).manual_seed(0)
    return torch.randint(experts - 1, (2, tokens, active), generator=generator, device=device).amin(0)


def check_group(device, experts, active, tokens=700):
    for count in (0, 1, tokens):
        chosen = choices(device, count, experts, active)
        assert all(map(torch.equal, CUDA.group(chosen, experts), REFERENCE.group(chosen, experts)))


def check_rows(device, width, active, dtype, tokens=5):
    draw, groups = random(device), REFERENCE.group(choices(device, tokens, 6, active), 6)
    assert_same(lambda kernels, x: kernels.gather_rows(x, groups), [draw(dtype, tokens, width)], dtype)
    inputs = draw(dtype, tokens * active, width), draw(FP32, tokens, active)
    assert_same(lambda kernels, rows, weights: kernels.combine_rows(rows, weights, groups), inputs, dtype)


CASES = {
    "softmax": partial(check_route, experts=64, active=8, scoring="softmax", renormalize=False, biased=False),
    "sigmoid": partial(check_route, experts=7, active=3, scoring="sigmoid", renormalize=True, biased=True),
    "group": partial(check_group, experts=4, active=3),
    "wide rows": partial(check_rows, width=2560, active=8, dtype=BF16),
    "odd rows": partial(check_rows, width=333, active=3, dtype=FP16),
}
