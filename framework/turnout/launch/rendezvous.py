"""How a rank finds the others, under torchrun or under Turnout's own launcher."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import count

import torch
import torch.distributed as dist

from turnout.base.environment import meeting_place
from turnout.base.errors import RunError, UserError
from turnout.base.hardware import Device, World

_HANDSHAKE_SECONDS = 600
_SECONDS_TO_SAVE_FIRST = 60
"""PyTorch's own timeout ends a process on the spot, so it comes this long after the run's."""
_NEVER_SECONDS = 10**6
_meetings = count()


def world_from_environment() -> World:
    """The world that a launcher describes in torchrun's variables, or else one process."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return World()
    size, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
    local = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    nodes = int(os.environ.get("GROUP_WORLD_SIZE", size // local))
    if nodes * local != size:
        raise UserError(f"This node has {local} of {size} ranks on {nodes} nodes. Give every node the same number.")
    return World(nodes, local, rank)


@contextmanager
def joined(world: World, device: Device | None = None, timeout: float = 1800) -> Iterator[None]:
    """Bring the default process group up, unless there is one process or the caller has done so.

    With no device, it serves for agreeing on what to run. A `timeout` of 0 seconds is none.
    """
    gpu = device.torch if device is not None and device.type == "cuda" else None
    if gpu:
        torch.cuda.set_device(gpu)
    if world.size == 1 or dist.is_initialized():
        yield
        return
    if (folder := meeting_place()) is not None:
        store: dist.Store = dist.FileStore(str(folder / f"store-{next(_meetings)}"), world.size)
    else:
        store = _fresh(next(dist.rendezvous("env://"))[0], world)
    limit = timedelta(seconds=(timeout or _NEVER_SECONDS) + _SECONDS_TO_SAVE_FIRST)
    dist.init_process_group(
        "nccl" if gpu else "gloo", store=store, rank=world.rank, world_size=world.size, device_id=gpu, timeout=limit
    )
    yield
    # Not after an error: that would wait for ranks that are stuck in a collective, which this rank's exit frees.
    dist.destroy_process_group()


def _fresh(store: dist.Store, world: World) -> dist.Store:
    """A part of torchrun's store that no earlier attempt has used.

    The store outlives elastic restarts, and its old addresses would be dialled again. The restart count cannot
    tell attempts apart, since an agent that restarts for a change of members does not count that. So each
    rank posts a random word, and rank 0 answers each word that it sees with a prefix of its own.
    """
    word = os.urandom(8).hex()
    if world.rank > 0:
        store.set(f"turnout/word/{world.rank}", word)
        prefix = store.get(f"turnout/answer/{word}").decode()
        store.set(f"turnout/{prefix}/heard/{world.rank}", "")
        return dist.PrefixStore(f"turnout/{prefix}", store)
    deadline = time.monotonic() + _HANDSHAKE_SECONDS
    while missing := [rank for rank in range(1, world.size) if not store.check([f"turnout/{word}/heard/{rank}"])]:
        if time.monotonic() > deadline:
            raise RunError(f"Rank {missing[0]} did not join within {_HANDSHAKE_SECONDS} seconds.")
        for rank in missing:
            store.set(f"turnout/answer/{store.get(f'turnout/word/{rank}').decode()}", word)
        time.sleep(0.01)
    return dist.PrefixStore(f"turnout/{word}", store)
