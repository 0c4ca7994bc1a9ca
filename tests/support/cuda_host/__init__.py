"""Running the CUDA kernels' own source on the host, with the product's launch sizes and arguments."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch

from tests.support.kernels import cpu_tensors_go_to
from turnout.api import shipped
from turnout_plugins.kernels.cuda.program import parameter_block
from turnout_plugins.kernels.cuda.quantized import QuantizedLaunches

HERE = Path(__file__).parent
MARGIN = 2**16
"""Bytes of NaNs on each side of a tensor, which show a stray write and spoil the result of a stray read."""
VERDICTS = ["", "a divergent shuffle", "a divergent barrier", "an impossible launch"]


def _library(source, *flags, mode=ctypes.RTLD_LOCAL):
    with tempfile.NamedTemporaryFile(suffix=".so") as built:
        # Without unique symbols, each library keeps its own shared memory and its own version of a template.
        options = ["-std=c++20", "-shared", "-fPIC", "-pipe", "-fno-gnu-unique", "-fno-strict-aliasing", f"-I{HERE}"]
        subprocess.run(["g++", *options, *flags, "-xc++", "-", "-o", built.name], input=source, text=True, check=True)
        return ctypes.CDLL(built.name, mode)


@cache
def _scheduler():
    return _library((HERE / "scheduler.cpp").read_text(), "-O2", mode=ctypes.RTLD_GLOBAL)


@cache
def _thread(program, folder):
    entry = f'extern "C" void thread(void** addresses) {{ call({program.entry}, addresses); }}'
    return _library(f'#include "cuda.h"\n{program.source}{entry}', f"-I{folder}").thread


class Host:
    """A GPU of one multiprocessor, so that a few rows are enough to send each block round its loop."""

    multiprocessors = 1

    def __init__(self, csrc=None):
        self.folder = (csrc or shipped("csrc")) / "cuda"

    def run(self, program, blocks, arguments):
        fenced = [_Fenced(x, n) if isinstance(x, torch.Tensor) else x for n, x in enumerate(arguments)]
        parameters = parameter_block([x.copy if isinstance(x, _Fenced) else x for x in fenced])
        verdict = _scheduler().run_grid(_thread(program, self.folder), parameters, blocks, program.threads)
        assert not verdict, VERDICTS[verdict]
        for x in fenced:
            if isinstance(x, _Fenced):
                x.copy_back()


class _Fenced:
    """A copy of a tensor between two margins, no better aligned than the tensor itself."""

    def __init__(self, tensor, number):
        # NaN in every dtype. Each tensor has its own, or one margin copied onto another would not show.
        self.tensor, nan = tensor, 0x7FC1 + number
        start = MARGIN + tensor.data_ptr() % 16
        stop = start + tensor.nbytes
        memory = torch.full(((stop + MARGIN) // 2,), nan, dtype=torch.int16).view(torch.uint8)
        self.copy = memory[start:stop].view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
        self.margins = [(margin, margin.clone()) for margin in (memory[:start], memory[stop:])]

    def copy_back(self):
        assert all(margin.equal(before) for margin, before in self.margins), "a write out of bounds"
        self.tensor.data.copy_(self.copy)


def cuda_kernels_on(machine):
    """Inside, Turnout's ops give CPU tensors to the CUDA launches, which this machine runs."""
    return cpu_tensors_go_to(QuantizedLaunches(lambda device: machine))
