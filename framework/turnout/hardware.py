"""Devices and process layouts as plain values, so that a run can be planned for hardware that is not here."""

import os
import platform
from dataclasses import dataclass
from pathlib import Path

import torch

from turnout.errors import UserError


@dataclass(frozen=True)
class Device:
    """What one rank computes on."""

    type: str
    """`cpu` or `cuda`."""
    name: str
    memory: int
    """Bytes that this rank may use."""
    fastest_dtype: torch.dtype
    """The narrowest dtype whose matrix products the hardware runs natively."""
    index: int | None = None

    @property
    def torch(self) -> torch.device:
        return torch.device(self.type, self.index)


@dataclass(frozen=True)
class World:
    """A grid of ranks, numbered node by node, and one rank's place in it."""

    nodes: int = 1
    ranks_per_node: int = 1
    rank: int = 0

    @property
    def size(self) -> int:
        return self.nodes * self.ranks_per_node

    @property
    def local_rank(self) -> int:
        return self.rank % self.ranks_per_node


def find_device(kind: str = "auto", world: World | None = None) -> Device:
    """This rank's device. `auto` is a GPU where there is one."""
    world = world or World()
    if kind == "cpu" or (kind == "auto" and not torch.cuda.is_available()):
        capabilities = torch.cpu.get_capabilities()
        bf16 = any(capabilities.get(flag) for flag in ("avx512_bf16", "amx_bf16", "bf16"))
        name = str(capabilities.get("cpu_name") or platform.machine())
        return Device("cpu", name, _host_memory() // world.ranks_per_node, torch.bfloat16 if bf16 else torch.float32)
    if (found := torch.cuda.device_count()) < world.ranks_per_node:
        raise UserError(
            f"device: this node runs {world.ranks_per_node} rank(s), and PyTorch sees {found} GPU(s). "
            "Start one rank for each GPU, or set device=cpu."
        )
    gpu = torch.cuda.get_device_properties(world.local_rank)
    dtype = torch.bfloat16 if gpu.major >= 8 else torch.float16
    return Device("cuda", gpu.name, gpu.total_memory, dtype, world.local_rank)


def _host_memory() -> int:
    """Physical memory, or the container's limit where that is lower."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else "max"
    return physical if text == "max" else min(physical, int(text))
