"""What a real run allocates and sends, against which the estimates of `turnout check` are held."""

from itertools import accumulate
from types import MappingProxyType

import numpy as np
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from turnout.api import Batch, World
from turnout.hardware import find_device
from turnout.recipe.recipe import load_recipe
from turnout.training.assembly import assemble
from turnout.training.plan import make_plan
from turnout.training.step import train_step


def write_tokens(path, vocab_size, count=100_000):
    np.save(path, np.random.default_rng(0).integers(vocab_size, size=count, dtype=np.int32))
    return path


def this_ranks_plan(overrides):
    recipe = load_recipe("base", overrides)
    world = World(1, dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else World()
    return make_plan(recipe, world, find_device("cpu", world))


def take_step(job, step):
    plan = job.plan
    windows = torch.randint(
        plan.shape.vocab_size, (plan.rank_batch, plan.shape.seq_len + 1), generator=torch.Generator()
    )
    keys = torch.arange(plan.rank_batch) if plan.shape.dropout else None
    train_step(job, step, Batch.from_windows(windows, keys=keys)).outcome()


def tensor_peak(overrides, steps=2):
    """The most bytes that PyTorch's allocator had out at once on this rank, through assembly and some steps."""
    plan = this_ranks_plan(overrides)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        job = assemble(plan)
        for step in range(1, steps + 1):
            take_step(job, step)
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


class _Sent(TorchDispatchMode):
    """Adds up what a rank sends to the only other one."""

    SHARES = MappingProxyType(
        {
            "send": (0, 1),
            "allreduce_": (0, 1),
            "all_reduce": (0, 1),
            "allgather_": (1, 1),
            "_allgather_base_": (1, 1),
            "all_gather_into_tensor": (0, 1),
            "_reduce_scatter_base_": (1, 0.5),
            "reduce_scatter_tensor": (0, 0.5),
            "alltoall_base_": (1, 0.5),
        }
    )
    """For each collective, the argument that is its input, and the share of that which leaves the rank."""

    def __init__(self):
        super().__init__()
        self.bytes = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        if "c10d" in operation.namespace and (name := operation.overloadpacket.__name__) in self.SHARES:
            argument, share = self.SHARES[name]
            self.bytes += share * sum(tensor.nbytes for tensor in tree_leaves(args[argument]))
        return operation(*args, **kwargs or {})


def bytes_sent(overrides):
    """In the second step of a run on two ranks."""
    job = assemble(this_ranks_plan(overrides))
    take_step(job, 1)
    with _Sent() as sent:
        take_step(job, 2)
    return sent.bytes


def each(measure, cases):
    return [measure(overrides) for overrides in cases]
