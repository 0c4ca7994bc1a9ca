"""What a real run allocates and sends, against which the estimates of `turnout check` are held."""

import gc
from itertools import accumulate

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

from turnout.api import Batch, World
from turnout.base.hardware import find_device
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


def tensor_peak(overrides):
    """The most bytes that PyTorch's allocator had out at once on this rank, through assembly and a step."""
    plan = this_ranks_plan(overrides)
    gc.collect()  # What an earlier measurement left must not be counted as freed by this one.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        take_step(assemble(plan), 1)
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def bytes_sent(overrides):
    """What this rank writes to its sockets in the second step of a run, by the kernel's count. Linux only."""
    job, process = assemble(this_ranks_plan(overrides)), psutil.Process()
    take_step(job, 1)
    before = process.io_counters().write_chars
    take_step(job, 2)
    return process.io_counters().write_chars - before


def each(measure, cases):
    """Tables and scratch that a process makes once would swamp a test's small model, so a first run is not kept."""
    measure(cases[0])
    return [measure(overrides) for overrides in cases]
