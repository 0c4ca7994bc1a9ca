"""The rate that MFU is a share of: the maker's figure for a GPU, and a measurement for a CPU."""

import time
from functools import cache

import torch

from turnout.base.environment import usable_cores
from turnout.base.hardware import find_device, known_gpu
from turnout.commands.compare.runs import Run
from turnout.contracts.precision import DTYPE_NAMES

_SIZE, _SECONDS = 1536, 0.25


def peak_rate(run: Run) -> tuple[float | None, str]:
    """The FLOP/s of all of a run's ranks together, if that can be known here, and a sentence on where it is from."""
    name = run.hardware["name"]
    if run.recipe["device"] == "cuda":
        if (gpu := known_gpu(name)) is None or gpu.peak_flops is None:
            return None, f"There is no MFU for the {name}, whose peak is not known."
        return gpu.peak_flops * run.ranks, f"MFU is against the {gpu.name}'s {gpu.peak_flops / 1e12:,.0f} TFLOP/s."
    here = find_device("cpu")
    if name != here.name:
        return None, f"There is no MFU for the {name}: a CPU's rate is measured, and this machine has another."
    threads = min(usable_cores(), run.ranks * run.hardware["threads"])
    rate = _matrix_rate(here.fastest_dtype, threads)
    return rate, (
        f"MFU is against this CPU's measured matrix rate: {rate / 1e9:,.0f} GFLOP/s "
        f"in {DTYPE_NAMES[here.fastest_dtype]} on {threads} thread(s)."
    )


@cache
def _matrix_rate(dtype: torch.dtype, threads: int) -> float:
    """The best of repeated products of square matrices."""
    left, right, out = torch.rand(3, _SIZE, _SIZE, generator=torch.Generator()).to(dtype)
    before, times = torch.get_num_threads(), list[float]()
    torch.set_num_threads(threads)
    try:
        while len(times) < 3 or sum(times) < _SECONDS:
            start = time.perf_counter()
            torch.mm(left, right, out=out)
            times.append(time.perf_counter() - start)
    finally:
        torch.set_num_threads(before)
    return 2 * _SIZE**3 / min(times)
