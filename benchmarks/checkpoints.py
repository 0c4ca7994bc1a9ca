"""How long a save holds training up, how long it takes to reach the disk, and how long a resume takes.

python -m benchmarks.checkpoints
"""

import tempfile
import time
from pathlib import Path

import turnout
from tests.support.commands import write_recipe
from turnout.base.hardware import World, find_device
from turnout.checkpoints.finding import newest_of_run
from turnout.checkpoints.saver import Saver, Snapshot
from turnout.launch.folder import RunFolder
from turnout.recipe.recipe import load_recipe
from turnout.training.assembly import assemble
from turnout.training.plan import make_plan

MODELS = [
    {"n_layers": 4, "n_heads": 4, "d_model": 128},
    {"n_layers": 6, "n_heads": 6, "d_model": 384},
    {"n_layers": 12, "n_heads": 12, "d_model": 768, "vocab_size": 50257},
]


def timed(function, *arguments, **options):
    began = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - began


def longest_pause(saver):
    """The longest that this thread waits for the interpreter while the save goes on, as a training step would."""
    longest = 0
    while saver.writing:
        longest = max(longest, timed(time.sleep, 0.001)[1] - 0.001)
    return longest


def measure(folder, model):
    recipe = write_recipe(folder, model=model, train={"steps": 1, "global_batch": 1})
    run = RunFolder((summary := turnout.train(recipe, quiet=True)).run_dir)
    (saved, _), verify = timed(newest_of_run, run.path)
    job, load = timed(assemble, make_plan(load_recipe(recipe), World(), find_device("cpu")), saved)
    shards = [*job.model.weights, *job.optimizer.state_shards()]
    state = saved.state.model_copy(update={"step": 2})
    with Saver(run, 0, None, {}) as saver:
        _, copy = timed(saver.save, 2, lambda: Snapshot.take(state, shards, copy=True))
        pause, write = timed(longest_pause, saver)
        saver.wait()
    size = sum(shard.values.nbytes for shard in shards) / 2**20
    times = " | ".join(f"{1000 * seconds:,.0f} ms" for seconds in (copy, pause, write, verify + load))
    print(f"| {summary.parameters / 1e6:.1f}M | {size:,.0f} MiB | {times} |", flush=True)


if __name__ == "__main__":
    turnout.tune_process()
    print("| Parameters | Size | Copy | Longest later pause | Writing | Verify and load |\n|" + " --- |" * 6)
    for model in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder), model)
