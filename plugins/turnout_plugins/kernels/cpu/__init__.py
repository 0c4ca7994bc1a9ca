"""The CPU's kernels: C++ in csrc/cpu, compiled at first use."""

from functools import cache

import torch

from turnout.api import Device, Precision
from turnout_plugins.kernels.cpu import launch
from turnout_plugins.kernels.cpu.build import INSTRUCTION_SETS, instruction_set
from turnout_plugins.kernels.cpu.library import Library
from turnout_plugins.kernels.selection import Offer, Unavailable

_OPERATIONS = frozenset({"add_norm", "activation", "rope", "linear", "attention", "cross_entropy", "adamw"})


def load(device: Device, precision: Precision) -> Offer:
    for dtype in (precision.compute, precision.parameter, precision.residual):
        if dtype not in (torch.float32, torch.bfloat16):
            raise Unavailable(f"the CPU kernels take fp32 and bf16, not {str(dtype).removeprefix('torch.')}")
    if device.present and (failure := register_kernels()):
        raise Unavailable(failure)
    return Offer(instruction_set(), _OPERATIONS, _OPERATIONS)


@cache
def register_kernels() -> str | None:
    """Build and register the kernels, once. Returns why that failed, if it did."""
    name = instruction_set()
    try:
        launch.register(Library(INSTRUCTION_SETS[name]), _tile_dtypes(name))
    except Unavailable as reason:
        return str(reason)
    return None


def _tile_dtypes(name: str) -> set[torch.dtype]:
    """The dtypes whose large products run on our tile. PyTorch has the matrix instructions of Arm and of AMX."""
    if not name.startswith("avx"):
        return set()
    amx = name == "avx512-bf16" and torch.cpu.get_capabilities().get("amx_bf16")
    return {torch.float32} if amx else {torch.float32, torch.bfloat16}
