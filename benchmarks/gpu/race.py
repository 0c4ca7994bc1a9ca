"""Whole steps on one GPU: Turnout's, and the baseline's as the best PyTorch trainers run it.

The baseline compiles each block, and the loss with the output projection, and takes cuDNN's attention. Its `fp8` mode
adds torchao's float8 with one scale a tensor, and its `graphs` mode compiles the whole model into CUDA graphs. Steps
are queued without waiting, for long enough that the card reaches its power limit.

Each contender has a process of its own. They all compile side by side, and are then timed one at a time.
"""

import gc
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, wait
from dataclasses import replace
from importlib.util import find_spec
from multiprocessing import get_context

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

OURS = {
    "Turnout": [],
    "Turnout, `pure`": ["precision=pure"],
    "Turnout, `pure`, fp8": ["precision=pure", "precision.matmul=fp8"],
    "Turnout, CUDA graph": ["train.cuda_graph=true"],
}
THEIRS = {
    "Baseline": "fp32",
    "Baseline, bf16 residual": "bf16",
    "Baseline, fp8": "fp8",
    "Baseline, CUDA graphs": "graphs",
}
KINDS = {"Attention": ("sdpa", "flash", "fmha", "cudnn"), "Matmuls": ("nvjet", "gemm", "cutlass", "cublas")}
"""Words in the names of kernels."""


def contenders(name, device_type):
    """Graphs are for models that the host holds back, and fp8 for wide ones."""
    width, gpu = baseline.Shape.parse(name).width, device_type == "cuda"
    skipped = ["graph"] * (width > 512 or not gpu) + ["fp8"] * (width < 2048 or not gpu)
    skipped += [] if find_spec("torchao") else ["Baseline, fp8"]
    return [label for label in (*OURS, *THEIRS) if not any(word in label for word in skipped)]


def ours(shape, device, settings):
    recipe = load_recipe("base", [*overrides(shape), "data.train={source: stdlib}", *settings])
    job = assemble(make_plan(recipe, World(), device))
    size = (shape.batch, shape.length + 1)
    return lambda: train_step(job, 1, Batch.from_windows(torch.randint(shape.vocabulary, size, device=device.torch)))


def theirs(shape, device, mode):
    with device.torch:
        model = baseline.GPT(shape, torch.bfloat16 if mode in ("bf16", "fp8") else torch.float32)
    if mode == "fp8":
        from torchao.float8 import convert_to_float8_training

        convert_to_float8_training(model.blocks)
    # One process compiles for every shape.
    torch.compiler.config.recompile_limit = 64
    if mode == "graphs":
        model.compile(dynamic=False, mode="reduce-overhead")
    elif device.type == "cuda":
        for part in (*model.blocks, model.loss):
            part.compile(dynamic=False)
    return baseline.stepper(model, shape, device.torch, torch.bfloat16)


def stepper(label, shape, device):
    return ours(shape, device, OURS[label]) if label in OURS else theirs(shape, device, THEIRS[label])


def free_memory():
    gc.collect()
    torch.cuda.empty_cache()
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()


def prepare(label, name, device_type):
    """Fill the compilers' caches. One layer has the graphs of all, and our kernels do not depend on the batch."""
    shape = baseline.Shape.parse(name)
    small = shape if "graph" in label else replace(shape, layers=1, batch=1 if label in OURS else shape.batch)
    stepper(label, small, find_device(device_type))()


def measure(label, name, device_type):
    """The mean step, the peak memory, and the seconds that a step spends in each kernel."""
    device = find_device(device_type)
    step, seconds = stepper(label, baseline.Shape.parse(name), device), 1.5 * (device_type == "cuda")

    def mean(count):
        torch.get_device_module(device_type).synchronize()
        began = time.perf_counter()
        for _ in range(count):
            step()
        torch.get_device_module(device_type).synchronize()
        return (time.perf_counter() - began) / count

    mean(3)
    count = max(3, round(seconds / mean(2)))
    mean(count // 2)
    result = {"step_seconds": mean(count), "peak_memory": peak_memory(device), "kernels": Counter()}
    with profile(activities=[ProfilerActivity.CUDA if device_type == "cuda" else ProfilerActivity.CPU]) as profiler:
        mean(1)
    for event in profiler.key_averages():
        result["kernels"][event.key] += event.self_device_time_total / 1e6
    return result


def by_kind(kernels):
    """Seconds in attention, in matmuls, and in all other kernels."""
    totals = dict.fromkeys([*KINDS, "Other"], 0.0)
    for name, seconds in kernels.items():
        own = name.startswith(("triton", "turnout", "void at::"))
        kinds = (kind for kind, words in KINDS.items() if not own and any(word in name for word in words))
        totals[next(kinds, "Other")] += seconds
    return totals


class Race:
    """Starts preparing at once, so that other checks can run meanwhile."""

    def __init__(self, models, device_type):
        self._device = device_type
        self._entries = [(label, name) for name in models for label in contenders(name, device_type)]
        self._processes = {label: ProcessPoolExecutor(1, get_context("spawn")) for label, _ in self._entries}
        self._prepared = [self._submit(prepare, *entry)[1] for entry in self._entries]

    def _submit(self, function, label, name):
        process = self._processes[label]
        return process.submit(function, label, name, self._device), process.submit(free_memory)

    def table(self):
        yield ["Model", "Contender", "Step", "Peak", "Tokens/s", *KINDS, "Other", "Largest other kernels, in ms"]
        wait(self._prepared)
        for label, name in self._entries:
            measured, freed = self._submit(measure, label, name)
            wait([freed])
            error = measured.exception()
            yield [name, label, *(["FAILED", repr(error)[:500]] if error else _cells(name, measured.result()))]
        for process in self._processes.values():
            process.shutdown()


def _cells(name, found):
    shape, seconds, kernels = baseline.Shape.parse(name), found["step_seconds"], found["kernels"]
    others = [(key, own) for key, own in kernels.most_common() if by_kind({key: 1})["Other"] and own][:12]
    return [
        f"{1000 * seconds:,.2f} ms",
        f"{found['peak_memory'] / 2**30:.1f} GiB",
        f"{shape.batch * shape.length / seconds:,.0f}",
        *(f"{1000 * total:.1f} ms" for total in by_kind(kernels).values()),
        ", ".join(f"`{key.removeprefix('void at::native::')[:70]}` {1000 * own:.1f}" for key, own in others),
    ]
