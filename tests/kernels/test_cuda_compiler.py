"""Compiling the CUDA kernels, which needs no GPU."""

import re
from itertools import product

import pytest
import torch

from tests.support.cuda_cases import BF16, FP16, FP32, Unattended, dropout_site
from tests.support.cuda_host import cuda_kernels_on
from tests.support.cuda_quantized import E4M3, E5M2, INT8, target
from tests.support.kernels import CUDA, head
from turnout.api import AdamRates, AdamState, Device, NormWeights, Precision, Projection, UserError
from turnout.registry.kernels import resolve
from turnout_plugins.blocks.optimized import Optimized
from turnout_plugins.kernels import quantized
from turnout_plugins.kernels.activation import KINDS
from turnout_plugins.kernels.native import Native

pytest.importorskip("cuda.bindings.nvrtc")
from tests.support.kernels import rotation as angles_of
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

    x, branch, dropout = make(1, 1, width, dtype=residual), make(1, 1, width), dropout_site("cpu", 1, 1, rate)
    norm = NormWeights(make(width), None if llama else make(width), 1e-5, llama)
    up, down = Projection(make(d_mlp, 8), None if llama else make(d_mlp)), Projection(make(8, d_mlp), None)
    labels, heads = torch.zeros(1, 1, dtype=torch.int64), width // head_dim
    qkv, rotation = (
        (make(1, 1, 8, heads // 8 + 2, head_dim), angles_of(labels, head_dim))
        if llama
        else (make(1, 1, heads, 3, head_dim), None)
    )
    with cuda_kernels_on(recorder := Recorder()):
        outputs = [
            *CUDA.add_norm(x, None, None, norm, dtype),
            *CUDA.add_norm(x, branch, dropout, norm, dtype),
            CUDA.add(x, branch, dropout),
            CUDA.mlp(make(1, 8), up, up if llama else None, down, "swiglu" if llama else "gelu"),
            *CUDA.self_attention(qkv, rotation, Unattended(), None),
            *(CUDA.normed_heads(qkv, *[NormWeights(make(head_dim), None, 1e-5, True)] * 2, rotation) if llama else ()),
        ]
        sum(output.sum() for output in outputs).backward()
        for cap in (None, 30.0):
            CUDA.cross_entropy(make(1, vocabulary).detach(), head(vocabulary, cap=cap), labels[0], None, torch.ones(()))
        state = AdamState(*[[torch.zeros(4)]] * 3, [torch.zeros(())])
        CUDA.adamw(state, [torch.zeros(4)], AdamRates(0.1, 0.9, 0.9, 0.1, 1e-8), *torch.ones(2))
    return list(recorder.programs)


MODELS = {
    "124m": lambda: programs(768, 3072, 64, 50304, llama=False, rate=0.1),
    "1.3b": lambda: programs(2048, 8192, 128, 50304, llama=False, dtype=FP16),
    "8b": lambda: programs(4096, 14336, 128, 128256, llama=True),
    "30b": lambda: programs(7168, 28672, 128, 50304, llama=False, rate=0.1),
    "70b": lambda: programs(8192, 28672, 128, 32000, llama=True, residual=BF16),
    "fp32": lambda: programs(1024, 4096, 64, 256, llama=False, dtype=FP32),
}


def quantized_programs(width, d_mlp, *, llama, int8=False, rows=8):
    """Those that 8-bit matmuls add."""
    forward, backward = (INT8, INT8) if int8 else (E4M3, E5M2)
    stream, hidden = (torch.zeros(rows, size, dtype=BF16) for size in (width, d_mlp))
    wide, gain, gate = stream.float(), stream[0], hidden if llama else None
    kind = KINDS["swiglu" if llama else "gelu"]

    def into(like, dtype):
        return list(target(like, dtype, "values factors" if int8 else None))

    with cuda_kernels_on(recorder := Recorder()):
        quantized.quantize(wide, list(target(wide, forward, "values transposed")), False)
        quantized.quantize(stream, into(stream, backward), int8)
        quantized.activate_quantized(hidden, gate, kind, into(hidden, forward))
        if int8:
            values = stream.to(INT8)
            quantized.scaled_matmul(values[:, :8].clone(), wide[0], values.T.contiguous(), wide[0], gain, stream, False)
        else:
            targets = into(hidden, backward), into(hidden, backward) if llama else []
            quantized.activate_backward_quantized(hidden, hidden, gate, kind, None, None, *targets)
    return list(recorder.programs)


MODELS_IN_8_BITS = {
    "1.3b fp8": lambda: quantized_programs(2048, 8192, llama=False),
    "8b fp8": lambda: quantized_programs(4096, 14336, llama=True),
    "8b int8": lambda: quantized_programs(4096, 14336, llama=True, int8=True),
}
BUILDS = [
    *product(MODELS, [90]),
    *product(["124m", "70b"], [80, 100]),
    *[("1.3b fp8", 89), ("8b fp8", 90), ("8b fp8", 100), ("8b int8", 80)],
]


@pytest.mark.parametrize(("model", "architecture"), BUILDS)
def test_kernels_compile_without_spilling_registers(model, architecture):
    for program in (MODELS | MODELS_IN_8_BITS)[model]():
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


def test_8_bit_kernels_compile_for_odd_sizes_and_for_consumer_blackwell():
    for program in quantized_programs(333, 1001, llama=True, rows=9):
        assert compiler.compile_program(program, 120).cubin.startswith(b"\x7fELF")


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
    assert re.fullmatch(
        r"reference \(.+\)", resolve("block", Optimized(), device, precision).kernels_in_use()["add_norm"]
    )
    with pytest.raises(UserError, match=r"block\.kernels: 'native' is not available"):
        resolve("block", Optimized(kernels="native"), device, precision)


def test_qk_norm_is_fused_only_on_request():
    qkv, norm = torch.zeros(1, 2, 1, 3, 64), NormWeights(torch.ones(64), None, 1e-5, True)
    for kernels, fused in [(Native(support=CUDA.support), False), (CUDA, True)]:
        with cuda_kernels_on(recorder := Recorder()):
            kernels.normed_heads(qkv, norm, norm, None)
        assert any("heads.cu" in program.source for program in recorder.programs) == fused
