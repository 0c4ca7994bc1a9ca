"""The CUDA kernels' own source, run without a GPU."""

import shutil

import pytest
import torch

from tests.support.cuda_cases import (
    BF16,
    CASES,
    FP32,
    check_activation,
    check_add_norm,
    check_cross_entropy,
    check_rope,
    dropout_site,
    random,
)
from tests.support.cuda_host import Host, cuda_kernels_on
from tests.support.cuda_quantized import E4M3, QUANTIZED_CASES, check_quantize
from tests.support.kernels import CUDA
from tests.support.models import FLOAT64, LLAMA, local_model, random_batch, relative_error, small_shape
from turnout.api import Device, Mixin, Objective, Precision, dropout_mask, shipped
from turnout.registry.kernels import resolve
from turnout_plugins.blocks.optimized import Optimized
from turnout_plugins.kernels import activation
from turnout_plugins.kernels.cuda.program import parameter_block


@pytest.fixture
def host():
    with cuda_kernels_on(Host()):
        yield


@pytest.mark.parametrize("name", CASES)
def test_kernels_match_float64(host, name):
    CASES[name]("cpu")


@pytest.mark.parametrize("name", QUANTIZED_CASES)
def test_8_bit_kernels_match_the_reference(host, name):
    QUANTIZED_CASES[name]("cpu")


def test_dropout_draws_the_reference_mask(host):
    dropout = dropout_site("cpu", 2, 9, 0.3)
    stream = CUDA.dropout(torch.ones(2, 9, 100), dropout)
    assert (stream != 0).equal(dropout_mask(*dropout[:3], 100, 0.3))


def test_a_tensor_that_starts_inside_a_word_is_read_in_smaller_ones(host):
    up = random("cpu")(BF16, 3 * 64 + 1)[1:].view(3, 64)
    assert activation.activate(up, None, None, 0).equal(activation.activate(up.clone(), None, None, 0))


def test_a_strided_tensor_is_refused():
    with pytest.raises(ValueError, match="contiguous"):
        parameter_block([torch.ones(8, 8).T])


def test_no_rows_give_zero_parameter_gradients(host):
    up, bias = torch.empty(0, 64), torch.ones(64)
    activation.activate_backward(up, up, None, bias, 0, None, up, None, grad_bias := torch.empty(64))
    assert not grad_bias.any()


FAULTS = {
    "barrier before reading": (
        "reduce.cuh",
        "__syncthreads();  // Every warp has written.",
        lambda: check_add_norm("cpu", 1024, FP32),
    ),
    "barrier after reading": (
        "reduce.cuh",
        "__syncthreads();  // Every warp has read,",
        lambda: check_add_norm("cpu", 1024, FP32),
    ),
    "barrier between parts": ("columns.cu", "__syncthreads();", lambda: check_activation("cpu", 64, FP32)),
    "barrier before overwriting": (
        "cross_entropy.cu",
        "__syncthreads();",
        lambda: check_cross_entropy("cpu", 4096, FP32, given_lse=True),
    ),
    "end of a row": (
        "norm.cu",
        "if ((pack + 1) * THREADS * VECTOR <= WIDTH || column < WIDTH)",
        lambda: check_add_norm("cpu", 100, FP32),
    ),
    "barrier before transposing": (
        "tile.cuh",
        "__syncthreads();  // The tile is whole.",
        lambda: check_quantize("cpu", 264, BF16, E4M3),
    ),
    "last row": ("strip.cuh", "if (first + r < rows)", lambda: check_activation("cpu", 64, FP32)),
    "last head": ("heads.cu", " < HEADS * PART", lambda: check_rope("cpu", 64, FP32)),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_removed_barrier_or_bounds_check_is_caught(tmp_path, name):
    file, removed, check = FAULTS[name]
    with cuda_kernels_on(Host()):
        check()
    path = shutil.copytree(shipped("csrc"), tmp_path / "csrc") / "cuda" / file
    assert removed in path.read_text()
    path.write_text(path.read_text().replace(removed, "//" if "//" in removed else ""))
    with cuda_kernels_on(Host(tmp_path / "csrc")), pytest.raises(AssertionError):
        check()


@pytest.mark.parametrize("changes", [{}, LLAMA | {"n_kv_heads": 2}], ids=["gpt2", "llama"])
def test_a_model_resolved_for_a_gpu_matches_float64(host, changes):
    class Planned(Optimized):
        def with_kernels(self, select, precision):
            return resolve("block", Optimized(), Device("cuda", "any", 2**30, BF16, present=False), precision)

    shape, precision = small_shape(dropout=0.1, **changes), Precision(BF16, BF16, FP32, BF16, FP32)
    models = local_model(shape, Planned(kernels="native"), precision=precision), local_model(shape, precision=FLOAT64)
    objective = Objective(Mixin(BF16), torch.tensor(48.0))
    grads, exact = (model.forward_backward([random_batch(shape)], objective)[1] for model in models)
    assert max(map(relative_error, grads, exact)) < 3e-2
