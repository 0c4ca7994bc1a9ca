"""Routing's kernels and whole mixtures of experts, on a GPU."""

import pytest
import torch

from tests.support.cuda_cases import BF16, FP16, FP32, random
from tests.support.cuda_routing import CASES, assert_same, choices
from tests.support.kernels import REFERENCE
from tests.support.models import FLOAT64, LLAMA, local_model, random_batch, relative_error, small_shape
from turnout.api import Mixin, Objective, Precision
from turnout.base.hardware import find_device
from turnout_plugins.blocks.moe import Moe
from turnout_plugins.kernels import cuda

KERNELS = ["native", "native_preview"]


@pytest.fixture(autouse=True)
def kernels(gpu):
    cuda.load(find_device(gpu), Precision())


@pytest.mark.parametrize("name", CASES)
def test_kernels_match_float64(gpu, name):
    CASES[name](gpu)
    CASES[name](gpu, tokens=20_001 if name == "group" else 301)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(0, 64, 64), (1, 64, 32), (13, 37, 45), (1001, 512, 264)])
def test_grouped_matmuls_take_any_sizes_and_idle_experts(gpu, dtype, tokens, inputs, outputs):
    draw, ends = random(gpu), REFERENCE.group(choices(gpu, tokens, 9, 3), 9).ends
    torch.full((2**22,), torch.nan, device=gpu)  # What the allocator hands out next.
    arguments = draw(dtype, 3 * tokens, inputs), draw(dtype, 9, outputs, inputs)
    assert_same(lambda kernels, rows, weight: kernels.grouped_linear(rows, weight, ends), arguments, dtype)


def gradients(model, shape, device):
    batch = random_batch(shape).map(lambda tensor: tensor.to(device))
    return model.forward_backward([batch], Objective(Mixin(FP32), torch.tensor(48.0, device=device)))[1]


@pytest.mark.parametrize("name", KERNELS)
def test_a_model_matches_float64_and_repeats_to_the_bit(gpu, name):
    shape, options = small_shape(**LLAMA), {"experts": 12, "active": 3, "shared": 1}
    model = local_model(shape, Moe(**options, kernels=name), device=gpu)
    exact = gradients(local_model(shape, Moe(**options), precision=FLOAT64), shape, "cpu")
    first, second = gradients(model, shape, gpu), gradients(model, shape, gpu)
    assert max(map(relative_error, first, exact)) < 1e-4
    assert all(a.equal(b) for weight, a, b in zip(model.weights, first, second, strict=True) if weight.stacked)


@pytest.mark.parametrize("name", KERNELS)
def test_the_host_never_waits(gpu, name):
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("on other GPUs, PyTorch's grouped matmul reads the groups' sizes on the host")
    shape = small_shape(**LLAMA)
    gpt = local_model(shape, Moe(kernels=name), precision=Precision(BF16, BF16), device=gpu).model
    context = gpt.context(random_batch(shape).map(lambda tensor: tensor.to(gpu)))
    x = random(gpu)(BF16, 3, 16, 32).requires_grad_()
    try:
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            with torch.autocast("cuda", BF16):
                mixed, losses, _ = gpt.blocks["0"].mlp(x, context)
            (mixed.sum() + sum(losses.values()).sum()).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
