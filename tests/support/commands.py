"""Running Turnout as its users do, and small recipes to run."""

__lazy_modules__ = ["tests.support.forked"]

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import yaml

from tests.support.forked import forked

TURNOUT = [sys.executable, "-m", "turnout"]
_TIMEOUT_SECONDS = 300


def turnout(*arguments, cwd=".", env=None, status=0, fresh=False):
    """Run the command in a process of its own, and check its exit status.

    The process is forked and has one thread. Ask for a `fresh` interpreter, which takes seconds, to test what a
    command imports or how it exits. Variables in `env` get one too, since many are read only at the start.
    """
    command = [*TURNOUT, *map(str, arguments)]
    if fresh or env:
        options = {"cwd": cwd, "env": os.environ | (env or {}), "capture_output": True, "text": True}
        result = subprocess.run(command, timeout=_TIMEOUT_SECONDS, **options)
    else:
        with tempfile.TemporaryDirectory() as folder:
            output, errors = Path(folder, "output"), Path(folder, "errors")
            with forked(*arguments, log=output, errors=errors, cwd=cwd) as process:
                process.join(_TIMEOUT_SECONDS)
                assert not process.is_alive(), f"still running after {_TIMEOUT_SECONDS} s"
            result = subprocess.CompletedProcess(command, process.exitcode, output.read_text(), errors.read_text())
    assert status is None or result.returncode == status, result.stdout + result.stderr
    return result


def write_corpus(path, words=4000, seed=0):
    """Text with enough pattern in it to learn from."""
    vocabulary = ["the", "train", "takes", "a", "turnout", "onto", "another", "track", "and", "stops.\n"]
    Path(path).write_text(" ".join(np.random.default_rng(seed).choice(vocabulary, words)))


def write_recipe(folder, **sections):
    """A recipe for a few steps of a very small model on the CPU. Mappings in `sections` are merged into it."""
    write_corpus(folder / "corpus.txt")
    recipe = {
        "run_dir": "run",
        "device": "cpu",
        "model": {"n_layers": 2, "n_heads": 2, "d_model": 32, "seq_len": 16},
        "data": {"train": "corpus.txt"},
        "precision": {"dtype": "fp32"},
        "optimizer": {"lr": 3e-3},
        "schedule": {"warmup_steps": 2},
        "train": {"steps": 8, "global_batch": 12},
    }
    for key, value in sections.items():
        recipe[key] = recipe.get(key, {}) | value if isinstance(value, dict) else value
    (folder / "small.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "small.yaml"


def with_schedule(folder, source):
    """The overrides that select the class `Custom` of some source code as the schedule."""
    hook = "import turnout\n@turnout.hookimpl\ndef turnout_schedule(): yield turnout.Component('custom', '', Custom)\n"
    (folder / "custom.py").write_text(f"{source}\n{hook}")
    return f"plugins={folder / 'custom.py'}", "schedule=custom"


def read_metrics(run_dir):
    """Each step's line, without its wall time."""
    lines = map(json.loads, (Path(run_dir) / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if key != "step_seconds"} for line in lines]


def losses(run_dir):
    return [line["loss"] for line in read_metrics(run_dir)]
