import pytest
import torch

from tests.support.cuda_cases import BF16, CASES, FP32, assert_close, dropout_arguments, random
from turnout.api import Precision, dropout_mask
from turnout.base.hardware import find_device
from turnout_plugins.kernels import activation, cross_entropy, cuda, norm, rope


@pytest.fixture(autouse=True)
def kernels(gpu):
    cuda.load(find_device(gpu), Precision())


@pytest.mark.parametrize("name", CASES)
def test_kernels_match_float64(gpu, name):
    CASES[name](gpu)


@pytest.mark.parametrize("name", CASES)
def test_kernels_match_float64_on_more_rows_than_blocks(gpu, name):
    CASES[name](gpu, rows=101 if name.startswith("cross") else 1201)


def test_dropout_draws_the_mask_that_a_cpu_draws(gpu):
    dropout = dropout_arguments(gpu, 4, 300, 0.3)
    ones = torch.ones(4, 300, 768, device=gpu)
    stream, _, _ = norm.add_norm(None, ones, None, *dropout, None, None, 0.0, False, FP32)
    assert (stream != 0).cpu().equal(dropout_mask(*(x.cpu() for x in dropout[:3]), 768, 0.3))


def parameter_gradients(x, bias, gain):
    _, normed, _ = norm.add_norm(x, x, bias, None, None, None, 0.0, gain, bias, 1e-5, False, FP32)
    grads = torch.autograd.grad(normed, [bias, gain], x)
    return *grads, activation.activate_backward(x.clone(), x, None, bias.detach(), False)[2]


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

    def normed(x, _):
        _, out, stats = norm.add_norm(x, None, None, None, None, None, 0.0, gain, None, 1e-5, True, BF16)
        return norm.add_norm_backward(None, out, x, stats, *[None] * 4, 0.0, gain, None, True, BF16, None)[0].add_(out)

    def activated(x, _):
        grad = activation.activate(x, None, gain, False)
        activation.activate_backward(grad, x, None, gain, False)
        return grad

    def turned(x, index):
        return rope.rope(x.view(1, -1, 8, 4, 128), index[None], 1e4, False).view_as(x)

    def scored(x, index):
        logits = x[0].clone()
        cross_entropy.cross_entropy(logits, width, index % width, 0, None, torch.ones((), device=gpu))
        return logits[None]

    for run in (normed, activated, turned, scored):
        assert_close([run(x, index)[:, -tail:].clone()], [run(x[:, -tail:].clone(), index[-tail:])], FP32)
