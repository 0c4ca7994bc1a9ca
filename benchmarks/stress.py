"""Kill a rank or the launcher at random moments, and check that the run still comes out bit for bit the same.

python -m benchmarks.stress --kills 50
"""

import argparse
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

from safetensors.numpy import load_file

from tests.support.commands import read_metrics, turnout, write_recipe
from tests.support.processes import is_alive, started, steps_logged, wait_until

STEPS_AFTER_THE_LAST_KILL = 12


def survive_kills(folder, kills, seed, nproc=2):
    """Count the kills by victim and moment. Raises if any left a process behind, or changed the result."""
    recipe = write_recipe(
        folder,
        model={"dropout": 0.1},
        train={"steps": 10**6},  # No launch ends before it is killed.
        checkpoint={"every": 2, "keep": 1},
    )
    command, run = ["train", recipe, "--nproc", nproc, "--quiet"], folder / "run"
    chance, counts = random.Random(seed), Counter()
    for kill in range(kills):
        with started(*command) as launcher:
            moment = ("saving", "training", "saving", "training", "starting")[kill % 5]
            _wait_for(moment, launcher, run, nproc, chance)
            family = [launcher, *launcher.children()]
            victim = chance.choice(family)
            victim.kill()
            output = launcher.communicate(timeout=60)[0]
            wait_until(lambda family=family: not any(map(is_alive, family)), seconds=30)
        assert launcher.returncode == (-9 if victim is launcher else 1), output
        counts["launcher" if victim is launcher else "rank", moment] += 1
    stop = f"train.stop_at={steps_logged(run) + STEPS_AFTER_THE_LAST_KILL}"
    turnout(*command, stop)
    turnout(*command, stop, f"run_dir={folder / 'whole'}")
    assert read_metrics(run) == read_metrics(folder / "whole")
    assert _shards(run) == _shards(folder / "whole")
    return counts


def _wait_for(moment, launcher, run, nproc, chance):
    wait_until(lambda: len(launcher.children()) == nproc)
    if moment == "starting":
        time.sleep(chance.uniform(0, 2))
        return
    target = steps_logged(run) + chance.randint(1, 4)
    wait_until(lambda: steps_logged(run) >= target or not is_alive(launcher))
    if moment == "saving":
        wait_until(lambda: any(run.glob("checkpoints/.draft-*")) or not is_alive(launcher))
    time.sleep(chance.uniform(0, 0.004 if moment == "saving" else 0.03))
    assert is_alive(launcher), launcher.communicate()[0]


def _shards(run):
    files = max(run.glob("checkpoints/step-*")).glob("*.safetensors")
    return {(file.name, name): array.tobytes() for file in files for name, array in load_file(file).items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--nproc", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        counts = survive_kills(Path(folder), arguments.kills, arguments.seed, arguments.nproc)
    for (victim, moment), count in sorted(counts.items()):
        print(f"{count:3} x killed the {victim} while {moment}")
    print("No process was left, and the metrics, weights and optimizer state equal the uninterrupted run's.")


if __name__ == "__main__":
    main()
