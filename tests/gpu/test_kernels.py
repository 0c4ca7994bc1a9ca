import pytest
import torch

from tests.support.cuda_cases import BF16, CASES, FP32, assert_close, dropout_site, random
from tests.support.cuda_quantized import QUANTIZED_CASES
from tests.support.kernels import CUDA, head
from tests.support.kernels import rotation as angles_of
from turnout.api import NormWeights, Precision, dropout_mask
from turnout.base.hardware import find_device
from turnout_plugins.kernels import activation, cuda


@pytest.fixture(autouse=True)
def kernels(gpu):
    cuda.load(find_device(gpu), Precision())


@pytest.mark.parametrize("name", CASES)
def test_kernels_match_float64(gpu, name):
    CASES[name](gpu)


@pytest.mark.parametrize("name", CASES)
def test_kernels_match_float64_on_more_rows_than_blocks(gpu, name):
    CASES[name](gpu, rows=101 if name.startswith("cross") else 1201)


@pytest.mark.parametrize("rows", [None, 1296, 1201], ids=["few rows", "whole words", "odd rows"])
@pytest.mark.parametrize("name", QUANTIZED_CASES)
def test_8_bit_kernels_match_the_reference(gpu, name, rows):
    if ("int8" if "int8" in name else "fp8") not in find_device(gpu).matmuls:
        pytest.skip("this GPU lacks the format")
    QUANTIZED_CASES[name](gpu, **{"rows": rows} if rows else {})


def test_dropout_draws_the_mask_that_a_cpu_draws(gpu):
    dropout = dropout_site(gpu, 4, 300, 0.3)
    ones = torch.ones(4, 300, 768, device=gpu)
    stream = CUDA.dropout(ones, dropout)
    assert (stream != 0).cpu().equal(dropout_mask(*(x.cpu() for x in dropout[:3]), 768, 0.3))


def parameter_gradients(x, bias, gain):
    _, normed = CUDA.add_norm(x, x, None, NormWeights(gain, bias, 1e-5, False), FP32)
    grad_bias = torch.empty_like(bias)
    activation.activate_backward(x, x, None, bias.detach(), 0, None, torch.empty_like(x), None, grad_bias)
    return *torch.autograd.grad(normed, [bias, gain], x), grad_bias


def test_parameter_gradients_are_the_same_bits_every_time_and_on_any_stream(gpu):
    draw = random(gpu)
    x, bias, gain = draw(FP32, 8, 4096, 768), draw(FP32, 768).requires_grad_(), draw(FP32, 768).requires_grad_()
    first = parameter_gradients(x, bias, gain)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(x)
        # A kernel that went to the default stream would run during this wait, and read zeros.
        torch.cuda._sleep(10**8)
        again = parameter_gradients(late.copy_(x), bias, gain)
        assert all(map(torch.equal, first, again))


def test_offsets_reach_past_two_to_the_31_elements(gpu):
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of free GPU memory")
    width, tail = 4096, 8
    rows = 2**31 // width + tail
    x, gain = torch.randn(1, rows, width, device=gpu, dtype=BF16), random(gpu)(BF16, width)
    index = torch.arange(rows, device=gpu)

    def with_gradient(function, x):
        out = function(leaf := x.detach().requires_grad_())
        return torch.autograd.grad(out, leaf, out.detach())[0].add_(out.detach())

    def normed(x, _):
        return with_gradient(lambda x: CUDA.norm(x, NormWeights(gain, None, 1e-5, True)), x)

    def activated(x, _):
        return with_gradient(lambda x: CUDA.activate(x, None, "gelu"), x)

    def turned(x, index):
        return CUDA.rope(x.view(1, -1, 32, 128), angles_of(index[None], 128)).view_as(x)

    def scored(x, index):
        logits = x[0].clone()
        CUDA.cross_entropy(logits, head(width), index % width, None, torch.ones((), device=gpu))
        return logits[None]

    for run in (normed, activated, turned, scored):
        assert_close([run(x, index)[:, -tail:].clone()], [run(x[:, -tail:].clone(), index[-tail:])], FP32)
