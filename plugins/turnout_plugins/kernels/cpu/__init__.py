"""The CPU's kernels: C++ in csrc/cpu, compiled at first use."""

from functools import cache

import torch

from turnout.api import Device, Precision, Unavailable
from turnout_plugins.kernels.cpu.build import INSTRUCTION_SETS, instruction_set
from turnout_plugins.kernels.cpu.launches import Launches
from turnout_plugins.kernels.cpu.library import Library
from turnout_plugins.kernels.support import Support

_DTYPES = (torch.float32, torch.bfloat16)
_IMPLEMENTATIONS = torch.library.Library("turnout", "IMPL", "CPU")


def load(device: Device, precision: Precision) -> Support:
    for dtype in (precision.compute, precision.parameter, precision.residual):
        if dtype not in _DTYPES:
            raise Unavailable(f"the CPU kernels take fp32 and bf16, not {str(dtype).removeprefix('torch.')}")
    if device.present and (failure := register_kernels()):
        raise Unavailable(failure)
    return Support(instruction_set(), dtypes=_DTYPES, tiled=_tiled(instruction_set()))


@cache
def register_kernels() -> str | None:
    """Build and register the kernels, once. Returns why that failed, if it did."""
    try:
        Launches(Library(INSTRUCTION_SETS[instruction_set()])).register(_IMPLEMENTATIONS)
    except Unavailable as reason:
        return str(reason)
    return None


def _tiled(name: str) -> tuple[torch.dtype, ...]:
    """PyTorch has the matrix instructions of Arm and of AMX, and Turnout's tile does not."""
    if not name.startswith("avx"):
        return ()
    amx = name == "avx512-bf16" and torch.cpu.get_capabilities().get("amx_bf16")
    return (torch.float32,) if amx else _DTYPES
