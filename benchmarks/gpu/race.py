"""Whole steps on one GPU: Turnout's, and the baseline's as the best PyTorch trainers run it. Each has its own process.

The baseline compiles each block, and the loss with the output projection, and takes cuDNN's attention. Steps are queued
without waiting, for long enough that the card reaches its power limit.
"""

import time
from collections import Counter
from dataclasses import replace

import baseline
import torch
from steps import overrides
from torch.profiler import ProfilerActivity, profile

from turnout.api import Batch, World
from turnout.base.hardware import find_device, peak_memory
from turnout.recipe.recipe import load_recipe
from turnout.training.assembly import assemble
from turnout.training.plan import make_plan
from turnout.training.step import train_step

CONTENDERS = {"default": "Turnout", "fp32": "Baseline", "pure": "Turnout, `pure`", "bf16": "Baseline, bf16 residual"}
"""Ours by their precision policy, and the baselines by the dtype of their residual stream."""
KINDS = {"Attention": ("sdpa", "flash", "fmha", "cudnn"), "Matmuls": ("nvjet", "gemm", "cutlass", "cublas")}
"""Words in the names of kernels."""


def ours(shape, device, *settings):
    recipe = load_recipe("base", [*overrides(shape), "data.train={source: stdlib}", *settings])
    job = assemble(make_plan(recipe, World(), device))
    size = (shape.batch, shape.length + 1)
    return lambda: train_step(job, 1, Batch.from_windows(torch.randint(shape.vocabulary, size, device=device.torch)))


def theirs(shape, device, residual):
    with device.torch:
        model = baseline.GPT(shape, torch.bfloat16 if residual == "bf16" else torch.float32)
    for part in (*model.blocks, model.loss) if device.type == "cuda" else ():
        part.compile(dynamic=False)
    return baseline.stepper(model, shape, device.torch, torch.bfloat16)


def warm(name, residual, device_type):
    """Fill the compiler's cache. One layer has the graphs of all."""
    theirs(replace(baseline.Shape.parse(name), layers=1), find_device(device_type), residual)()


def measure(name, contender, device_type, seconds, *settings):
    """The mean step, the peak memory, and the seconds that a step spends in each kernel."""
    shape, device = baseline.Shape.parse(name), find_device(device_type)
    policy = f"precision={contender}"
    step = theirs(shape, device, contender) if contender in ("fp32", "bf16") else ours(shape, device, policy, *settings)

    def mean(count):
        torch.get_device_module(device_type).synchronize()
        began = time.perf_counter()
        for _ in range(count):
            step()
        torch.get_device_module(device_type).synchronize()
        return (time.perf_counter() - began) / count

    mean(2)
    count = max(2, round(seconds / mean(2)))
    mean(count // 2)
    result = {"step_seconds": mean(count), "peak_memory": peak_memory(device), "kernels": Counter()}
    with profile(activities=[ProfilerActivity.CUDA if device_type == "cuda" else ProfilerActivity.CPU]) as profiler:
        mean(2)
    for event in profiler.key_averages():
        result["kernels"][event.key] += event.self_device_time_total / 2e6
    return result


def by_kind(kernels):
    """Seconds in attention, in matmuls, and in all other kernels."""
    totals = dict.fromkeys([*KINDS, "Other"], 0.0)
    for name, seconds in kernels.items():
        own = name.startswith(("triton", "turnout", "void at::"))
        totals[next((kind for kind, words in KINDS.items() if not own and any(w in name for w in words)), "Other")] += (
            seconds
        )
    return totals
