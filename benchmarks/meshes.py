"""Training on several CPU ranks: beside plain FSDP2, and layout beside layout.

    python benchmarks/meshes.py plain [SHAPE...] [--against eager compiled]
    python benchmarks/meshes.py layouts [SHAPE] [--ranks 2] [--only TEXT]

Shapes are those of baseline.py. Each figure comes from new processes that divide the cores among them, and is the
median of `--steps` steps after two more to warm up.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from baseline import GPT, Shape
from steps import overrides
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import turnout
from turnout.api import World
from turnout.base.hardware import find_device, peak_memory
from turnout.recipe.recipe import load_recipe
from turnout.testing.ranks import run_ranks
from turnout.training.assembly import assemble
from turnout.training.plan import make_plan

WARM_UP = 2
LAYOUTS = {
    2: [
        "dp_shard=2",
        "dp_shard=2 reshard=true",
        "dp_replicate=2",
        "cp=2",
        "cp=2 cp_rotate=ring",
        "tp=2",
        "pp=2",
        "pp=2 pp_schedule=interleaved",
    ],
    4: [
        "dp_shard=4",
        "dp_replicate=2 dp_shard=2",
        "dp_shard=2 cp=2",
        "dp_shard=2 tp=2",
        "dp_shard=2 pp=2",
        "cp=2 tp=2",
        "cp=2 pp=2",
        "tp=2 pp=2",
    ],
}


def take_share_of_cores():
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // dist.get_world_size()))


def plain_rank(shape, steps, compiled):
    """FSDP2 as a careful user sets it up: a unit per block, 16-bit weights that stay gathered, and fused AdamW."""
    take_share_of_cores()
    device, ranks = find_device("cpu"), dist.get_world_size()
    model, mesh = GPT(shape), init_device_mesh("cpu", (ranks,))
    policy = MixedPrecisionPolicy(device.fastest_dtype, reduce_dtype=torch.float32)
    for module in (*model.blocks, model):
        if compiled and module is not model:
            module.compile()
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    optimizer, times = torch.optim.AdamW(model.parameters(), fused=True), []
    for _ in range(WARM_UP + steps):
        began = time.perf_counter()
        with torch.autocast("cpu", device.fastest_dtype, enabled=device.fastest_dtype != torch.float32):
            loss = model(*torch.randint(shape.vocabulary, (2, shape.batch // ranks, shape.length)))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - began)
    return statistics.median(times[WARM_UP:]), peak_memory(device)


def turnout_rank(settings):
    """What `turnout train` does on a rank. Then the bytes of its weights and optimizer state, counted."""
    take_share_of_cores()
    world = World(1, dist.get_world_size(), dist.get_rank())
    os.environ |= {"RANK": str(world.rank), "WORLD_SIZE": str(world.size)}
    turnout.tune_process()
    summary = turnout.train("base", *settings, quiet=True)
    job = assemble(make_plan(load_recipe("base", settings), world, find_device("cpu", world)))
    stored = sum(shard.values.nbytes for shard in (*job.model.weights, *job.optimizer.state_shards()))
    layout = job.plan.layout
    return summary, stored, layout.parameter_shards * layout.feature_shards * layout.stages


def time_turnout(shape, steps, ranks, mesh=""):
    """Seconds a step, and on the fullest rank: peak memory, stored bytes, and an even share of the whole."""
    with tempfile.TemporaryDirectory() as name:
        data, folder, steps = Path(name, "tokens.npy"), Path(name, "run"), WARM_UP + steps
        count = steps * shape.batch * shape.length + 1
        np.save(data, np.random.default_rng(0).integers(shape.vocabulary, size=count, dtype=np.uint32))
        settings = [f"data.train={data}", f"run_dir={folder}", f"train.steps={steps}", "device=cpu", *overrides(shape)]
        results = run_ranks(ranks, turnout_rank, [*settings, *(f"mesh.{key}" for key in mesh.split())], timeout=3600)
        lines = (folder / "metrics.jsonl").read_text().splitlines()
    summary, _, parts = results[0]
    seconds = statistics.median(json.loads(line)["step_seconds"] for line in lines[WARM_UP:])
    # An fp32 weight and AdamW's two moments.
    return seconds, summary.speed.peak_memory, max(stored for _, stored, _ in results), 12 * summary.parameters / parts


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def table(*columns):
    row(*columns)
    row(*["---"] * len(columns))


def beside_plain(arguments):
    table("shape", "Turnout", *(f"plain, {mode}" for mode in arguments.against), "speed-up")
    for name in arguments.shapes or ["tiny", "small", "wide-vocab"]:
        shape, ranks = Shape.parse(name), arguments.ranks
        results = [time_turnout(shape, arguments.steps, ranks)[:2]]
        for mode in arguments.against:
            found = run_ranks(ranks, plain_rank, shape, arguments.steps, mode == "compiled", timeout=3600)
            results.append((found[0][0], max(memory for _, memory in found)))
        cells = (f"{1000 * seconds:,.0f} ms, {memory / 2**20:,.0f} MiB" for seconds, memory in results)
        row(name, *cells, f"{min(seconds for seconds, _ in results[1:]) / results[0][0]:.2f}")


def each_layout(arguments):
    shape = Shape.parse((arguments.shapes or ["4,4,256,256,4096,8"])[0])
    table("mesh", "step", "beside shard 2", "stored", "even share", "peak memory")
    chosen = [(arguments.ranks, mesh) for mesh in LAYOUTS[arguments.ranks] if arguments.only in mesh]
    first = None
    for ranks, mesh in dict.fromkeys([(2, LAYOUTS[2][0]), *chosen]):
        seconds, peak, *sizes = time_turnout(shape, arguments.steps, ranks, mesh)
        first = first or seconds
        sizes = [f"{size / 2**20:,.1f} MiB" for size in sizes]
        row(f"`{mesh}`", f"{1000 * seconds:,.0f} ms", f"{seconds / first:.2f}", *sizes, f"{peak / 2**20:,.0f} MiB")


def main():
    parts = {"plain": beside_plain, "layouts": each_layout}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=list(parts))
    parser.add_argument("shapes", nargs="*")
    parser.add_argument("--ranks", type=int, choices=list(LAYOUTS), default=2)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--against", nargs="+", choices=["eager", "compiled"], default=["eager", "compiled"])
    parser.add_argument("--only", default="", help="time only the layouts that contain this text")
    arguments = parser.parse_args()
    print(f"torch {torch.__version__}, {len(os.sched_getaffinity(0))} cores\n")
    parts[arguments.part](arguments)


if __name__ == "__main__":
    main()
