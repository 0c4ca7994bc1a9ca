"""The hardware that a run is checked for."""

from dataclasses import replace

import torch

from turnout.base.errors import UserError, suggestion
from turnout.base.hardware import GPUS, Device, World, find_device, known_gpu

MAX_RANKS = 2**20
_MAX_GIB = 2**20
_USUAL_GPU = "h100"


def target_world(nodes: int, nproc: int) -> World:
    if min(nodes, nproc) < 1 or nodes * nproc > MAX_RANKS:
        raise UserError(f"--nodes times --nproc must be between 1 and {MAX_RANKS:,}, not {nodes:,} x {nproc:,}.")
    return World(nodes, nproc)


def target_device(kind: str, world: World, gpu: str | None, memory: float | None) -> tuple[Device, list[str]]:
    """The device of each rank, given the recipe's `device`, and what was assumed on the way."""
    if memory is not None and not 0 < memory <= _MAX_GIB:
        raise UserError(f"--memory is the GiB that each rank has, such as 80. It cannot be {memory:g}.")
    notes = []
    if gpu is not None:
        if (device := known_gpu(gpu)) is None:
            raise UserError(
                f"--gpu: '{gpu}' is not a known card. {suggestion(gpu, GPUS)} "
                "For any other, name a similar one and give its --memory."
            )
        if kind == "cpu":
            notes.append(f"Warning: the recipe sets device: cpu. To run on the {device.name}, set device=cuda.")
    elif kind == "cuda" and not torch.cuda.is_available():
        device = GPUS[_USUAL_GPU]
        notes.append(f"There is no GPU here, so an {device.name} is assumed. --gpu names another card.")
    else:
        device = find_device(kind)
        if world.nodes > 1 and memory is None:
            notes.append("Each node is taken to be like this machine. --gpu and --memory describe other hardware.")
        if device.type == "cpu":
            device = replace(device, memory=device.memory // world.ranks_per_node)
    return replace(device, present=False, memory=device.memory if memory is None else int(memory * 2**30)), notes
