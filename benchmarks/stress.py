"""Put one run through kills, signals and mesh changes, and check that its curve is the uninterrupted run's.

python -m benchmarks.stress --faults 200

Each launch draws a mesh and ends in a fault. Launches are forked from a process that has imported PyTorch.
"""

import argparse
import os
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from tests.support.commands import read_metrics, write_recipe
from tests.support.forked import family, forked
from tests.support.processes import is_alive, steps_logged, wait_until

MESHES = [
    "--nproc=1",
    "--nproc=2",
    "--nproc=3",
    "--nodes=2",
    *(f"--nproc=2 mesh.{axis}=2" for axis in ("dp_replicate", "cp", "tp", "pp")),
    "--nproc=4 mesh.tp=2",
]
FAULTS = ("kill", "signal", "kill", "signal", "mesh change")
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
TOLERANCES = {"loss": 1e-5, "val_loss": 1e-5, "grad_norm": 1e-4, "lr": 0}
"""Relative. Meshes add in different orders, and nothing else may differ."""


def survive(folder, faults, seed, same_mesh=False):
    """The count of each kind of fault, and each figure's largest error. Raises if a fault did any harm."""
    recipe = write_recipe(
        folder,
        model={"dropout": 0.1},
        data={"val_fraction": 0.05},
        optimizer={"lr": 3e-4},
        train={"steps": 10**6},  # No launch ends before its fault.
        eval={"every": 3},
        checkpoint={"every": 2, "keep": 1},
    )
    run, log, chance, counts = folder / "run", folder / "log", random.Random(seed), Counter()
    mesh = MESHES[1]
    for number in range(faults):
        fault = FAULTS[number % (len(FAULTS) - same_mesh)]
        mesh = mesh if same_mesh else chance.choice([other for other in MESHES if other != mesh])
        command = ["train", recipe, *mesh.split()]
        try:
            if fault == "mesh change":
                _run_to(steps_logged(run) + chance.randint(2, 4), command, log)
                counts["stopped at a step, and changed the mesh"] += 1
            else:
                counts[_strike(fault, command, run, log, chance)] += 1
            assert "is damaged" not in log.read_text()
        except AssertionError as error:
            error.add_note(f"Fault {number + 1} ({fault}, on {mesh}) printed:\n{log.read_text()}")
            raise
    last, command = steps_logged(run) + 6, ["train", recipe, *(mesh.split() if same_mesh else ())]
    _run_to(last, command, log)
    _run_to(last, [*command, f"run_dir={folder / 'whole'}"], log)
    return counts, compare_curves(run, folder / "whole", exact=same_mesh)


def _run_to(step, command, log):
    with forked(*command, f"train.stop_at={step}", log=log) as process:
        process.join()
    assert process.exitcode == 0, log.read_text()


def _strike(fault, command, run, log, chance):
    """Start a launch, and kill or signal one of its processes. Returns what was done."""
    number = signal.SIGKILL if fault == "kill" else chance.choice(SIGNALS)
    moment = chance.choice(("starting", "training", "training", "saving", "saving"))
    with forked(*command, log=log) as process:
        _wait_for(moment, process, run, chance)
        members = family(process)
        assert members, "the launch ended by itself"
        victim = chance.choice(members)
        victim.send_signal(number)
        process.join(120)
        assert process.exitcode not in (None, 0), f"the exit status is {process.exitcode}"
        wait_until(lambda: not _in_session(process.pid), seconds=30)
    if fault == "signal" and moment != "starting":
        assert process.exitcode == 128 + number, f"the exit status is {process.exitcode}"
        assert (run / f"checkpoints/step-{steps_logged(run):06d}").exists(), "the last step is not saved"
    return f"sent {number.name} to {'the command' if victim is members[0] else 'a rank'} while {moment}"


def _wait_for(moment, process, run, chance):
    if moment == "starting":
        time.sleep(chance.uniform(0.02, 0.5))
        return
    target = steps_logged(run) + chance.randint(2, 4)
    wait_until(lambda: steps_logged(run) >= target or not process.is_alive())
    if moment == "saving":
        wait_until(lambda: any(run.glob("checkpoints/.draft-*")) or not process.is_alive())
    time.sleep(chance.uniform(0, 0.004 if moment == "saving" else 0.03))


def _in_session(session):
    """Whether a launch has left a process behind, even one that it started after the fault."""
    for process in psutil.process_iter():
        with suppress(OSError):
            if os.getsid(process.pid) == session and is_alive(process):
                return True
    return False


def compare_curves(run, whole, *, exact):
    got, expected = read_metrics(run), read_metrics(whole)
    assert len(got) == len(expected), f"there are {len(got)} lines, and {len(expected)} steps"
    for line, same in zip(got, expected, strict=True):
        assert (line["step"], *line) == (same["step"], *same), f"{line} stands in place of {same}"
    errors = {}
    for name, tolerance in TOLERANCES.items():
        ours, theirs = (np.array([line[name] for line in lines if name in line]) for lines in (got, expected))
        errors[name] = np.abs(ours / theirs - 1).max()
        assert errors[name] <= (0 if exact else tolerance), f"{name} is off by {errors[name]:.1e}"
    return errors


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--same-mesh", action="store_true", help="Stay on two ranks, and allow no error at all.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        counts, errors = survive(Path(folder), arguments.faults, arguments.seed, arguments.same_mesh)
        steps = steps_logged(Path(folder, "run"))
    for fault, count in sorted(counts.items()):
        print(f"{count:3} x {fault}")
    print(f"No process was left, and each of {steps:,} steps is there once. Against the uninterrupted run:")
    for name, error in errors.items():
        print(f"    {name} is within {error:.1e}")


if __name__ == "__main__":
    main()
