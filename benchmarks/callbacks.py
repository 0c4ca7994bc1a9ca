"""What callbacks cost on the steps that they do not want, as a share of a step of the `tiny` shape.

    python benchmarks/callbacks.py

Two runs differ by far more than that, so the loop's calls to them are timed within one run.
"""

import statistics
import tempfile
import time
from pathlib import Path

from baseline import SHAPES
from steps import overrides

import turnout
from turnout.launch.folder import RunFolder
from turnout.training.callbacks import Callbacks

STEPS = 200


def timed(method, spent):
    def call(*arguments):
        began = time.perf_counter()
        method(*arguments)
        spent.append(time.perf_counter() - began)

    return call


def main():
    spent = {name: [] for name in ("before_step", "before_update", "after_step")}
    for name, times in spent.items():
        setattr(Callbacks, name, timed(getattr(Callbacks, name), times))
    idle = "callbacks=[samples, {name: layer_stats, every: 0}, {name: profile, steps: [1]}, early_stop]"
    with tempfile.TemporaryDirectory() as run:
        settings = "data={train: {source: stdlib}, val_fraction: 0.01}", f"train.steps={STEPS}", f"run_dir={run}"
        turnout.train("base", *overrides(SHAPES["tiny"]), *settings, idle, quiet=True)
        step = statistics.median(line["step_seconds"] for line in RunFolder(Path(run)).read_metrics())
    cost = sum(map(statistics.median, spent.values()))
    print(f"Four idle callbacks take {1e6 * cost:.0f} µs of a step of {1e3 * step:.1f} ms: {cost / step:.2%}")


if __name__ == "__main__":
    main()
