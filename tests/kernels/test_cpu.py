"""The CPU kernels, one by one."""

import pytest
import torch

from tests.support.cpu_cases import (
    CASES,
    DTYPES,
    EMULATED_AVX512,
    Draw,
    assert_close,
    kernels_built_with,
    run_case,
    threads,
)
from tests.support.kernels import CPU, REFERENCE
from tests.support.kernels import rotation as angles_of
from turnout.api import DropoutSite, Mask, NormWeights, dropout_mask
from turnout_plugins.kernels import activation, attention, cross_entropy, linear, norm, rope
from turnout_plugins.kernels.cpu import register_kernels
from turnout_plugins.kernels.cpu.build import INSTRUCTION_SETS, instruction_set


@pytest.fixture(autouse=True, scope="module")
def native():
    assert register_kernels() is None


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("flags", "seeds"),
    [(INSTRUCTION_SETS[instruction_set()], range(30)), ((), range(30, 42)), (EMULATED_AVX512, range(42, 54))],
    ids=["native", "portable", "avx512"],
)
def test_a_kernel_agrees_with_float64_on_random_shapes_and_strides(case, flags, seeds):
    with kernels_built_with(flags):
        for seed in seeds:
            run_case(case, seed)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("count", [1, 3, 8])
def test_the_work_divides_among_any_number_of_threads(case, count):
    with threads(count), kernels_built_with(INSTRUCTION_SETS[instruction_set()]):
        for seed in range(100 * count, 100 * count + 4):
            run_case(case, seed)


def test_dropout_keeps_exactly_the_features_of_the_reference():
    draw = Draw(0)
    bits = draw.integers(2**32, 4), draw.integers(2**24, 4, 50), torch.tensor(7)
    dropped = CPU.dropout(torch.ones(4, 50, 101), DropoutSite(*bits, 0.3))
    assert torch.equal(dropped != 0, dropout_mask(*bits, 101, 0.3))


def test_layernorm_survives_a_mean_far_larger_than_the_deviation():
    x = 1000 + Draw(0).normal(1, 8, 100)
    normed = CPU.norm(x, NormWeights(torch.ones(100), None, 1e-5, False))
    assert (normed - torch.layer_norm(x.double(), [100])).abs().max() < 5e-4


@pytest.mark.parametrize("kind", ["gelu", "gelu_tanh", "swiglu", "relu2"])
def test_activations_and_their_slopes_are_right_far_into_both_tails(kind):
    x = torch.cat([torch.linspace(-12, 12, 2001), torch.tensor([-1e10, -200, -89, 89, 200, 1e10])])[:, None]
    results = []
    for kernels, dtype in ((CPU, torch.float32), (REFERENCE, torch.float64)):
        leaf = x.to(dtype, copy=True).requires_grad_()
        inputs = (torch.ones_like(leaf), leaf) if kind == "swiglu" else (leaf, None)
        out = kernels.activate(*inputs, kind)
        results.append(torch.cat([out, *torch.autograd.grad(out.sum(), leaf)]).double())
    torch.testing.assert_close(*results, rtol=2e-6, atol=2e-6)


def test_rotary_positions_256_and_257_stay_distinct_in_bf16():
    x, rotation = (
        Draw(0).normal(1, 1, 3, 64, dtype=torch.bfloat16).repeat(1, 2, 1, 1),
        angles_of(torch.tensor([[256, 257]]), 64),
    )
    rotated = CPU.rope(x, rotation)
    assert not torch.equal(rotated[0, 0], rotated[0, 1])
    assert_close(rotated, REFERENCE.rope(x.double(), rotation), torch.bfloat16)


def test_attention_stays_finite_when_scores_are_huge():
    qkv = (1e6 * Draw(0).normal(1, 70, 2, 3, 20)).requires_grad_()
    out = attention.NativeAttention().attend_packed(qkv, Mask())
    assert out.isfinite().all() and torch.autograd.grad(out.sum(), qkv)[0].isfinite().all()


def test_a_document_is_untouched_by_the_one_before_it():
    qkv, mask = Draw(0).normal(1, 150, 2, 4, 16), Mask(starts=(torch.arange(150)[None] >= 77) * 77)
    before = attention.NativeAttention().attend_packed(qkv, mask)
    qkv[:, :77] *= -30
    assert torch.equal(attention.NativeAttention().attend_packed(qkv, mask)[:, 77:], before[:, 77:])


def test_the_backward_pass_gives_each_block_of_keys_its_share():
    draw, backend = Draw(0), attention.NativeAttention()
    query, key, value, grad = (draw.normal(2, 90, 2, 12) for _ in range(4))
    out, lse = backend.forward(query, key, value, Mask())
    whole = backend.backward(grad, query, key, value, out, lse, Mask())
    first, second = (
        backend.backward(grad, query, key[:, part], value[:, part], out, lse, Mask(offset=-part.start))
        for part in (slice(0, 37), slice(37, 90))
    )
    assert_close(first[0] + second[0], whole[0].double(), torch.float32)
    for index in (1, 2):
        assert_close(torch.cat([first[index], second[index]], 1), whole[index].double(), torch.float32)


OPERATIONS = {
    "norm": lambda x: CPU.norm(x, NormWeights(x.new_ones(24), None, 1e-5, False)),
    "gelu": lambda x: CPU.activate(x, None, "gelu"),
    "gelu_tanh": lambda x: CPU.activate(x, None, "gelu_tanh"),
    "relu2": lambda x: CPU.activate(x, None, "relu2"),
    "swiglu": lambda x: CPU.activate(torch.ones_like(x), x, "swiglu"),
    "linear": lambda x: linear.linear(x, x.new_ones(5, 24), None),
    "attention": lambda x: attention.packed_attention(x.abs().view(1, 9, 1, 3, 8), 0, None)[0],
    "logsumexp": lambda x: cross_entropy.logsumexp(x[0], 24, 0.0),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_value_that_is_not_finite_reaches_the_output(name, dtype):
    for value in (torch.nan, torch.inf):
        for column in (3, 11, 23):
            x = Draw(0).normal(1, 9, 24, dtype=dtype)
            x[0, 4, column] = value
            assert not OPERATIONS[name](x).isfinite().all()


@pytest.mark.parametrize(
    "call",
    [
        lambda: linear.linear(torch.ones(2, 3), torch.ones(4, 5), None),
        lambda: linear.linear(torch.ones(3, 2).T, torch.ones(4, 3), None),
        lambda: CPU.matmul(torch.ones(2, 3), torch.ones(4, 5), torch.ones(2, 5)),
        lambda: activation.activate(torch.ones(2, 3, dtype=torch.float16), None, None, 0),
        lambda: activation.activate(torch.ones(2, 3), None, torch.ones(1), 0),
        lambda: CPU.activate(torch.ones(2, 3), None, "swiglu"),
        lambda: norm.Add.apply(torch.ones(2, 2, 3), torch.ones(1, 2, 3), None),
        lambda: attention.attention(torch.ones(1, 4, 1, 8), torch.ones(1, 4, 1, 8), torch.ones(1, 3, 1, 8), 0, None),
        lambda: rope.rope(torch.ones(1, 1, 1, 3, 4), torch.tensor([[-1]]), torch.ones(2), 1.0, False),
        lambda: cross_entropy.cross_entropy(torch.ones(2, 3), 4, 0.0, torch.zeros(2, dtype=torch.int64), 0, None, None),
        lambda: attention.packed_attention(torch.ones(1, 4, 1, 3, 4), 0, torch.zeros(1, 2, dtype=torch.int64)),
    ],
)
def test_tensors_that_a_kernel_would_misread_are_refused(call):
    with kernels_built_with(INSTRUCTION_SETS[instruction_set()]), pytest.raises((TypeError, ValueError)):
        call()


def test_the_ops_pass_pytorchs_own_checks():
    draw, ops = Draw(0), torch.ops.turnout
    x, vector, weight, qkv = (draw.normal(*shape) for shape in ((2, 5, 12), (12,), (7, 12), (2, 5, 2, 3, 4)))
    positions = draw.integers(9, 2, 5)
    dropout = (draw.integers(99, 2), positions, torch.tensor(1), 0.2)
    for op, arguments in (
        (ops.add_norm, (x, x, *dropout, vector, vector, 1e-5, False, torch.float32, False)),
        (ops.activate, (x, x, vector, 2)),
        (ops.activate_backward, (x, x, None, vector, 0, x.clone(), x.clone(), None, vector.clone())),
        (ops.linear, (x, weight, None)),
        (ops.linear_backward, (draw.normal(2, 5, 7), x, weight, True, torch.float32)),
        (ops.rope, (qkv, positions, torch.ones(2), 1.0, False)),
        (ops.packed_attention, (qkv, 0, None)),
        (ops.attention, (*qkv.unbind(3), 0, None)),
    ):
        torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))


def test_a_matmul_ignores_the_strides_of_axes_of_one_element():
    scalar, row = torch.tensor(3.0).expand(1, 1), torch.arange(10.0).as_strided((1, 5), (0, 2))
    for left, right in ((scalar, row), (row, row.T)):
        CPU.matmul(left, right, out := torch.empty(1, right.shape[1]))
        assert torch.equal(out, left @ right)


def test_a_frozen_projection_keeps_no_input_and_gets_no_gradient():
    x, weight, bias = Draw(0).normal(3, 8).requires_grad_(), Draw(1).normal(5, 8), Draw(2).normal(5).requires_grad_()
    out = CPU.linear(x, weight, bias)
    assert out.grad_fn.saved_tensors[0] is None
    out.sum().backward()
    torch.testing.assert_close([x.grad, bias.grad], [weight.sum(0).expand(3, 8), torch.full((5,), 3.0)])
