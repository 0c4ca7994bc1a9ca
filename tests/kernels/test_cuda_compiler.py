"""Compiling the CUDA kernels, which needs no GPU."""

import re
from itertools import product

import pytest
import torch

from tests.support.cuda_cases import BF16, FP16, FP32, dropout_arguments
from tests.support.cuda_host import cuda_kernels_on
from tests.support.models import small_shape
from turnout.api import Device, Precision, UserError
from turnout_plugins.blocks.optimized import Optimized
from turnout_plugins.kernels import activation, adamw, block_norm, cross_entropy, heads

pytest.importorskip("cuda.bindings.nvrtc")
from turnout_plugins.kernels.cuda import compiler


class Recorder:
    multiprocessors = 132

    def __init__(self):
        self.programs = {}

    def run(self, program, blocks, arguments):
        self.programs[program] = None


def programs(width, d_mlp, head_dim, vocabulary, *, llama, dtype=BF16, residual=FP32, rate=0.0):
    """The kernels that training a model of this shape launches."""

    def make(*shape, dtype=dtype):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    x, branch, gain = make(1, 1, width, dtype=residual), make(1, 1, width), make(width)
    bias, dropout = None if llama else make(width), dropout_arguments("cpu", 1, 1, rate)
    up, positions, count = make(1, d_mlp), torch.zeros(1, 1, dtype=torch.int64), width // head_dim
    shape = small_shape(d_model=width, n_heads=count, **{"n_kv_heads": 8, "positions": "rope"} if llama else {})
    packed = (count + 2 * shape.n_kv_heads) * head_dim
    with cuda_kernels_on(recorder := Recorder()):
        outputs = [
            block_norm.add_norm(True, x, None, None, None, None, None, 0.0, gain, bias, 1e-5, llama, dtype)[1],
            *block_norm.add_norm(True, x, branch, bias, *dropout, gain, bias, 1e-5, llama, dtype)[:2],
            block_norm.add_norm(True, x, branch, bias, *dropout, None, None, 0.0, False, dtype)[0],
            activation.project_activation(up, up if llama else None, None if llama else make(d_mlp), False, up),
            *heads.project_heads(make(1, 1, 8), make(packed, 8), None if llama else make(packed), positions, shape),
        ]
        sum(output.sum() for output in outputs).backward()
        logits, labels = make(1, vocabulary).detach(), torch.zeros(1, dtype=torch.int64)
        cross_entropy.cross_entropy(logits, vocabulary, labels, 0, None, torch.ones(()))
        adamw.adamw(*[[torch.zeros(4)]] * 4, [torch.zeros(())], 0.1, 0.9, 0.9, 0.1, 1e-8, *torch.ones(2))
    return list(recorder.programs)


MODELS = {
    "124m": lambda: programs(768, 3072, 64, 50304, llama=False, rate=0.1),
    "1.3b": lambda: programs(2048, 8192, 128, 50304, llama=False, dtype=FP16),
    "8b": lambda: programs(4096, 14336, 128, 128256, llama=True),
    "30b": lambda: programs(7168, 28672, 128, 50304, llama=False, rate=0.1),
    "70b": lambda: programs(8192, 28672, 128, 32000, llama=True, residual=BF16),
    "fp32": lambda: programs(1024, 4096, 64, 256, llama=False, dtype=FP32),
}


@pytest.mark.parametrize(("model", "architecture"), [*product(MODELS, [90]), *product(["124m", "70b"], [80, 100])])
def test_kernels_compile_without_spilling_registers(model, architecture):
    for program in MODELS[model]():
        log = compiler.compile_program(program, architecture).log
        assert re.search(r" 0 bytes stack frame, 0 bytes spill stores", log), f"{program.source}{log}"
        assert "warning" not in log


def test_kernels_compile_for_odd_and_very_large_widths_and_for_turing():
    odd, widest = (
        programs(333, 1001, 3, 1031, llama=False, dtype=FP16),
        programs(16384, 53248, 128, 64, llama=True, dtype=FP16),
    )
    for program in (*odd, *widest):
        assert compiler.compile_program(program, 75).cubin.startswith(b"\x7fELF")


def test_the_cache_is_used_and_a_damaged_entry_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("TURNOUT_CACHE", str(tmp_path))
    program = MODELS["fp32"]()[0]
    cubin = compiler.cached_cubin(program, 90)
    (entry,) = (tmp_path / "cuda").iterdir()
    written = entry.stat().st_ino
    assert compiler.cached_cubin(program, 90) == cubin
    assert entry.stat().st_ino == written
    entry.write_bytes(entry.read_bytes()[:-100])
    assert compiler.cached_cubin(program, 90) == cubin
    assert compiler.cached_cubin(program, 80) != cubin


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine on which the kernels cannot be loaded")
def test_a_gpu_that_cannot_be_used_gives_the_reference_and_the_reason():
    device, precision = Device("cuda", "any", 2**30, BF16, index=0), Precision()
    assert re.fullmatch(r"reference \(.+\)", Optimized().resolve(device, precision).kernels_in_use()["add_norm"])
    with pytest.raises(UserError, match=r"block\.kernels: the native kernels cannot be had"):
        Optimized(kernels="native").resolve(device, precision)
