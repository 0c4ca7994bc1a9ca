"""Devices and process layouts as plain values, so that a run can be planned for hardware that is not here."""

import os
import platform
import re
import resource
import sys
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from turnout.base.environment import meeting_place
from turnout.base.errors import UserError


@dataclass(frozen=True)
class Device:
    """What one rank computes on."""

    type: str
    """`cpu` or `cuda`."""
    name: str
    memory: int
    """Bytes that this rank may use."""
    fastest_dtype: torch.dtype
    """The narrowest dtype whose matmuls the hardware runs natively."""
    index: int | None = None
    peak_flops: float | None = None
    """The maker's figure for dense 16-bit matmuls, where it is known."""
    present: bool = True
    """False for a device that is only planned for. Plugins then decide without touching it or building anything."""
    matmuls: tuple[str, ...] = ()
    """The 8-bit formats that the hardware multiplies: `int8`, `fp8` or both."""

    @property
    def torch(self) -> torch.device:
        return torch.device(self.type) if self.index is None else torch.device(self.type, self.index)


@dataclass(frozen=True)
class World:
    """A grid of ranks, numbered node by node, and one rank's place in it."""

    nodes: int = 1
    ranks_per_node: int = 1
    rank: int = 0

    @property
    def size(self) -> int:
        return self.nodes * self.ranks_per_node


_DEVICES = Path("/dev")

_INT8, _BOTH = ("int8",), ("int8", "fp8")
GPUS = {
    gpu.name.lower(): gpu
    for gpu in (
        Device("cuda", "T4", 15 * 2**30, torch.float16, peak_flops=65e12),
        Device("cuda", "V100", 32 * 2**30, torch.float16, peak_flops=125e12),
        Device("cuda", "L4", 22 * 2**30, torch.bfloat16, peak_flops=121e12, matmuls=_BOTH),
        Device("cuda", "L40S", 44 * 2**30, torch.bfloat16, peak_flops=362e12, matmuls=_BOTH),
        Device("cuda", "RTX-4090", 24 * 2**30, torch.bfloat16, peak_flops=165e12, matmuls=_BOTH),
        Device("cuda", "A100", 79 * 2**30, torch.bfloat16, peak_flops=312e12, matmuls=_INT8),
        Device("cuda", "A100-40GB", 39 * 2**30, torch.bfloat16, peak_flops=312e12, matmuls=_INT8),
        Device("cuda", "H100", 79 * 2**30, torch.bfloat16, peak_flops=989e12, matmuls=_BOTH),
        Device("cuda", "H100-PCIe", 79 * 2**30, torch.bfloat16, peak_flops=756e12, matmuls=_BOTH),
        Device("cuda", "H100-NVL", 93 * 2**30, torch.bfloat16, peak_flops=835e12, matmuls=_BOTH),
        Device("cuda", "H200", 139 * 2**30, torch.bfloat16, peak_flops=989e12, matmuls=_BOTH),
        Device("cuda", "B200", 178 * 2**30, torch.bfloat16, peak_flops=2250e12, matmuls=_BOTH),
    )
}
"""Well-known cards, by lower-case name."""


def known_gpu(name: str) -> Device | None:
    """The most specific of `GPUS` whose every word is in a name such as `NVIDIA H100 80GB HBM3`."""
    words = set(re.split(r"[ _-]", name.lower()))
    matches = [key for key in GPUS if words.issuperset(key.split("-"))]
    return GPUS[max(matches, key=len)] if matches else None


def find_device(kind: str = "auto", world: World | None = None) -> Device:
    """This rank's device. `auto` is a GPU where there is one."""
    world = world or World()
    # Rehearsed nodes share one machine, and so its devices.
    neighbours = world.size if meeting_place() else world.ranks_per_node
    index = world.rank % neighbours
    if kind == "cpu" or not _gpu_is_usable(wanted=kind == "cuda"):
        capabilities = torch.cpu.get_capabilities()
        bf16 = any(capabilities.get(flag) for flag in ("avx512_bf16", "amx_bf16", "bf16"))
        name = str(capabilities.get("cpu_name") or platform.machine())
        cpu = Device("cpu", name, _host_memory() // neighbours, torch.bfloat16 if bf16 else torch.float32)
        # Without these instructions PyTorch multiplies int8 in plain loops. Every CPU with AMX has them too.
        return replace(cpu, matmuls=_INT8 if capabilities.get("avx512_vnni") else ())
    if (found := torch.cuda.device_count()) < neighbours:
        raise UserError(
            f"device: this machine runs {neighbours} rank(s), and PyTorch sees {found} GPU(s). "
            "Start one rank for each GPU, or set device=cpu."
        )
    gpu = torch.cuda.get_device_properties(index)
    dtype = torch.bfloat16 if gpu.major >= 8 else torch.float16
    known = known_gpu(gpu.name)
    if known is not None and abs(known.memory / gpu.total_memory - 1) < 0.05:
        # The table's round figure, so that a plan for the card and a run on it choose the same micro-batch.
        return replace(known, name=gpu.name, index=index)
    matmuls = _BOTH if (gpu.major, gpu.minor) >= (8, 9) else _INT8 if gpu.major >= 8 else ()
    return Device("cuda", gpu.name, gpu.total_memory, dtype, index, matmuls=matmuls)


def _gpu_is_usable(*, wanted: bool) -> bool:
    """False only where there is no GPU. One that PyTorch cannot use is an error, and no reason to crawl on the CPU."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return True
        # This asks NVML, which also answers where CUDA cannot start.
        counted = torch.cuda.device_count()
    said = [str(warning.message).partition(" (Triggered")[0] for warning in caught]
    faults = [text for text in said if "CUDA initialization" in text and "no NVIDIA driver" not in text]
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1", "NoDevFiles")
    if not hidden and (faults or counted or any(os.access(file, os.R_OK) for file in _DEVICES.glob("nvidia[0-9]*"))):
        built = "Check the driver with nvidia-smi." if torch.version.cuda else "It was built without CUDA."
        raise UserError(
            f"device: this machine has a GPU that PyTorch {torch.__version__} cannot use. {next(iter(faults), built)}\n"
            "Install a driver and a build of PyTorch that suit each other, or set device=cpu."
        )
    return wanted


def peak_memory(device: Device) -> int:
    """The most bytes that this process has held: the allocator's on a GPU, and the resident set on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device.torch)
    if sys.platform == "linux":
        # Not `getrusage`, whose peak a process inherits from the one that started it.
        return int(Path("/proc/self/status").read_bytes().partition(b"VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _host_memory() -> int:
    """Physical memory, or the container's limit where that is lower."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else "max"
    return physical if text == "max" else min(physical, int(text))
