"""The CUDA kernels of routing, without a GPU."""

import re

import pytest
import torch

from tests.support.cuda_cases import BF16
from tests.support.cuda_host import Host, cuda_kernels_on
from tests.support.cuda_routing import CASES
from tests.support.kernels import CUDA
from turnout.api import Device, Precision
from turnout.registry.kernels import resolve
from turnout_plugins.blocks.moe import Moe


@pytest.mark.parametrize("name", CASES)
def test_kernels_match_float64(name):
    with cuda_kernels_on(Host()):
        CASES[name]("cpu")


def test_kernels_compile_without_spilling_registers():
    pytest.importorskip("cuda.bindings.nvrtc")
    from tests.kernels.test_cuda_compiler import Recorder
    from turnout_plugins.kernels.cuda.compiler import compile_program

    with cuda_kernels_on(recorder := Recorder()):
        routing = CUDA.route(torch.zeros(1, 128, requires_grad=True), 8, "softmax", True, None)
        groups = CUDA.group(routing.chosen, 128)
        rows = CUDA.gather_rows(torch.zeros(1, 2048, dtype=BF16, requires_grad=True), groups)
        CUDA.combine_rows(rows, routing.weights, groups).sum().backward()
    assert len(recorder.programs) == 7
    for program in recorder.programs:
        log = compile_program(program, 90).log
        assert re.search(r" 0 bytes stack frame, 0 bytes spill stores", log), f"{program.source}{log}"
        assert "warning" not in log


@pytest.mark.parametrize(("kernels", "used"), [("auto", "reference"), ("native_preview", "native_preview (CUDA)")])
def test_they_run_only_where_they_are_asked_for(kernels, used):
    block = resolve("block", Moe(kernels=kernels), Device("cuda", "any", 2**30, BF16, present=False), Precision())
    assert block.kernels_in_use()["route"] == used
    assert block.kernels_in_use()["norm"].endswith("(CUDA)")
