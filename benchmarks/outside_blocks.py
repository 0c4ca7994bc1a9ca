"""Whole steps with blocks from outside the project, as a share of `optimized`'s rate for each FLOP.

    python benchmarks/outside_blocks.py [--device cpu] [--seconds 2] [--set KEY=VALUE ...]

The blocks take turns in one process, a few steps at a time, so that a drift of the machine falls on all alike.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from baseline import SHAPES, Shape
from steps import overrides

import turnout
from turnout.api import Batch, World
from turnout.base.hardware import find_device
from turnout.recipe.recipe import load_recipe
from turnout.training.assembly import assemble
from turnout.training.plan import make_plan
from turnout.training.step import train_step

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "examples/turnout-speedrun/src"))
BLOCKS = {
    "optimized": [],
    "plain": [f"plugins={HERE / 'blocks/plain.py'}"],
    "layered": [f"plugins={HERE / 'blocks/layered.py'}"],
    "speedrun": ["plugins=turnout_speedrun"],
}
MODELS = {
    "cpu": {
        "tiny": overrides(SHAPES["tiny"]),
        "small": overrides(SHAPES["small"]),
        "long": [*overrides(Shape(4, 4, 256, 1024, 256, 4)), "model.positions=rope", "model.norm=rmsnorm"],
    },
    "cuda": {
        "gpu-124m": [*overrides(Shape(12, 12, 768, 1024, 50304, 32)), "model.positions=rope", "model.norm=rmsnorm"]
    },
}


def stepper(settings, device):
    """A function that runs some steps and gives the model's FLOPs a second."""
    job = assemble(make_plan(load_recipe("base", settings), World(), device))
    plan = job.plan
    windows = torch.randint(plan.shape.vocab_size, (plan.rank_batch, plan.shape.seq_len + 1), device=device.torch)

    def run(seconds):
        began, steps = time.perf_counter(), 0
        while not steps or time.perf_counter() < began + seconds:
            steps += 1
            train_step(job, steps, Batch.from_windows(windows)).outcome()
        return steps * plan.step_tokens * plan.cost.flops_per_token / (time.perf_counter() - began)

    run(0.5)
    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=list(MODELS), default="cpu")
    parser.add_argument("--seconds", type=float, default=0.4, help="of each turn")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    turnout.tune_process()
    device, shares = find_device(arguments.device), {name: [] for name in BLOCKS}
    print(
        f"{device.name}, torch {torch.__version__}\n\n| shape | {' | '.join(BLOCKS)} |\n|"
        + " --- |" * (1 + len(BLOCKS))
    )
    with tempfile.TemporaryDirectory() as folder:
        np.save(data := Path(folder, "tokens.npy"), np.arange(10**5) % 256)
        for model, sizes in MODELS[arguments.device].items():
            common = [*sizes, f"data.train={data}", *arguments.set]
            runs = {name: stepper([*common, *plugin, f"block={name}"], device) for name, plugin in BLOCKS.items()}
            turns = [{name: run(arguments.seconds) for name, run in runs.items()} for _ in range(arguments.turns)]
            for name in BLOCKS:
                shares[name].append(statistics.median(turn[name] / turn["optimized"] for turn in turns))
            rate = statistics.median(turn["optimized"] for turn in turns)
            cells = [f"{rate / 1e9:,.0f} GFLOP/s", *(f"{shares[name][-1]:.2f}" for name in list(BLOCKS)[1:])]
            print(f"| {model} | {' | '.join(cells)} |", flush=True)
    print(f"| geometric mean | {' | '.join(f'{statistics.geometric_mean(each):.2f}' for each in shares.values())} |")


if __name__ == "__main__":
    main()
