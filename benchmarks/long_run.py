"""The memory and step time of a long run, with its evaluations and saves, a fifth at a time.

python -m benchmarks.long_run [--steps 20000]
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

from tests.support.commands import write_recipe
from tests.support.processes import started, steps_logged

PARTS = 5


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20_000)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as name:
        run, resident = Path(name, "run"), [0] * PARTS
        recipe = write_recipe(Path(name), model={"dropout": 0.1}, data={"val_fraction": 0.1}, train={"steps": steps})
        with started("train", recipe, "--quiet") as process:
            while process.poll() is None:
                part = min(PARTS - 1, steps_logged(run) * PARTS // steps)
                resident[part] = max(resident[part], process.memory_info().rss)
                time.sleep(0.5)
            assert process.returncode == 0, process.communicate()[0]
        seconds = [json.loads(line)["step_seconds"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    for part in range(PARTS):
        start, stop = part * steps // PARTS, (part + 1) * steps // PARTS
        median = 1000 * statistics.median(seconds[start:stop])
        print(f"steps {start + 1:>6} to {stop:>6}: {median:.2f} ms a step, {resident[part] / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
