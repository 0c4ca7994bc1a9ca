"""Whole steps of `turnout train`, on a CPU and default settings, beside plain PyTorch. Each runs in a new process.

    python benchmarks/steps.py [SHAPE...] [--against eager compiled ...] [--set KEY=VALUE ...]

Shapes are those of baseline.py. The speed-up is over the faster of `eager` and `compiled`. `allocator` is that
faster mode again with Turnout's allocator settings. The last column is the model's matrix arithmetic, with
causal attention counted at half, as a share of the best rate that `torch.mm` reaches in the same run.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from baseline import Shape

from turnout.api import DTYPES
from turnout.base.hardware import find_device

RIVALS = {"eager": [], "compiled": ["--compile"], "allocator": ["--keep-memory"], "transformers": ["--transformers"]}
DEFAULT_SHAPES = ["tiny", "small", "small-dropout", "wide-vocab", "gpt2"]


def run(*arguments):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stdout + result.stderr)
    return result.stdout


def matrix_rate(dtype_name):
    """FLOP/s of `torch.mm`: the median over repeats, at the best of a few sizes."""
    device = find_device("cpu")
    dtype, rates = DTYPES[dtype_name] if dtype_name else device.fastest_dtype, []
    for size in (1024, 2048):
        left, right, out = torch.randn(3, size, size, device=device.torch, dtype=dtype)
        times = []
        while len(times) < 5 or sum(times) < 0.5:
            began = time.perf_counter()
            torch.mm(left, right, out=out)[0, 0].item()
            times.append(time.perf_counter() - began)
        rates.append(2 * size**3 / statistics.median(times))
    return max(rates)


def overrides(shape):
    """The recipe keys that make the baseline's model."""
    model = {
        "n_layers": shape.layers,
        "n_heads": shape.heads,
        "d_model": shape.width,
        "d_mlp": shape.hidden,
        "seq_len": shape.length,
        "vocab_size": shape.vocabulary,
        "dropout": shape.dropout,
    }
    if shape.llama:
        model |= {"n_kv_heads": shape.kv_heads, "norm": "rmsnorm", "mlp": "swiglu", "positions": "rope"}
        model |= {"bias": "false"}
    return [*(f"model.{key}={value}" for key, value in model.items()), f"train.global_batch={shape.batch}"]


def time_turnout(shape, rate, arguments):
    """The median of a run's steps but its first fifth, on random tokens."""
    tokens = shape.batch * shape.length
    rough_seconds = 10 * tokens * shape.width * (12 * shape.layers * shape.width + shape.vocabulary) / rate
    steps = max(4, min(int(2 * arguments.seconds / rough_seconds), 500))
    with tempfile.TemporaryDirectory() as name:
        data, folder = Path(name, "tokens.npy"), Path(name, "run")
        np.save(data, np.random.default_rng(0).integers(shape.vocabulary, size=steps * tokens + 1, dtype=np.uint32))
        settings = [f"data.train={data}", f"run_dir={folder}", f"train.steps={steps}", "device=cpu"]
        settings += [f"precision.dtype={arguments.dtype or 'auto'}", *overrides(shape), *arguments.set]
        run("-m", "turnout", "train", "base", *settings)
        lines = (folder / "metrics.jsonl").read_text().splitlines()
        speed = json.loads((folder / "summary.json").read_text())["speed"]
    seconds = statistics.median(json.loads(line)["step_seconds"] for line in lines[max(1, steps // 5) :])
    flops = speed["flops_per_rank"] / speed["tokens_per_second"] * tokens / seconds
    return {"step_seconds": seconds, "peak_memory": speed["peak_memory"], "share": flops / rate}


def time_rivals(name, arguments):
    common = [Path(__file__).with_name("baseline.py"), name, "--seconds", arguments.seconds]
    common += ["--dtype", arguments.dtype] if arguments.dtype else []
    results = {}
    for rival in sorted(arguments.against, key=list(RIVALS).index):
        mode = RIVALS[faster_mode(results) or "eager"] if rival == "allocator" else []
        results[rival] = json.loads(run(*common, *RIVALS[rival], *mode).splitlines()[-1])
    return results


def faster_mode(results):
    return min({"eager", "compiled"} & set(results), key=lambda mode: results[mode]["step_seconds"], default=None)


def cell(result):
    return f"{1000 * result['step_seconds']:,.1f} ms, {result['peak_memory'] / 2**20:,.0f} MiB"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*")
    parser.add_argument("--dtype", choices=["bf16", "fp32"], help="by default, the one that the hardware has")
    parser.add_argument("--against", nargs="*", choices=list(RIVALS), default=list(RIVALS))
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="overrides for Turnout")
    parser.add_argument("--seconds", type=float, default=3.0, help="the least time to measure each for")
    arguments = parser.parse_args()

    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        rate = process.submit(matrix_rate, arguments.dtype).result()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, torch.mm at {rate / 1e9:,.0f} GFLOP/s\n")
    columns = ["shape", "Turnout", *(rival for rival in RIVALS if rival in arguments.against), "speed-up", "share"]
    print("|", " | ".join(columns), "|\n|" + " --- |" * len(columns), flush=True)
    gains = []
    for name in arguments.shapes or DEFAULT_SHAPES:
        ours, rivals = time_turnout(Shape.parse(name), rate, arguments), time_rivals(name, arguments)
        if mode := faster_mode(rivals):
            gains.append(rivals[mode]["step_seconds"] / ours["step_seconds"])
        cells = [
            name,
            cell(ours),
            *map(cell, rivals.values()),
            f"{gains[-1]:.2f}" if mode else "",
            f"{ours['share']:.0%}",
        ]
        print("|", " | ".join(cells), "|", flush=True)
    if len(gains) > 1:
        print(f"\nGeometric mean of the speed-ups: {statistics.geometric_mean(gains):.2f}")


if __name__ == "__main__":
    main()
