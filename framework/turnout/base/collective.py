"""The few things that the core does with all ranks at once. In one process each is the identity."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """Add up a tensor over the world, in place."""
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


def on_any_rank(flag: bool, device: torch.device) -> bool:
    return bool(sum_over_ranks(torch.tensor(int(flag), device=device))) if dist.is_initialized() else flag


def from_all_ranks[Value](value: Value, group: dist.ProcessGroup | None = None) -> list[Value]:
    """Each rank's value, in the order of the ranks."""
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group)
    return values


def gathered_on_first_rank[Value](value: Value, group: dist.ProcessGroup | None = None) -> list[Value]:
    """As `from_all_ranks` on rank 0. The others get an empty list."""
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * dist.get_world_size() if dist.get_rank() == 0 else []
    dist.gather_object(value, values or None, dst=0, group=group)
    return values


def on_first_rank[Value](function: Callable[[], Value], group: dist.ProcessGroup | None = None) -> Value:
    """Call a function on rank 0 while the others wait, and give them all its result."""
    if not dist.is_initialized():
        return function()
    result: list[Any] = [function() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(result, src=0, group=group)
    value: Value = result[0]
    return value
