"""Checks of a callback, in real runs of a very small model."""

import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from turnout.base.errors import UserError
from turnout.checkpoints.format import State, list_checkpoints
from turnout.commands.live_model import live_model
from turnout.contracts.callback import Callback, PeriodicCallback
from turnout.launch.folder import RunFolder
from turnout.launch.rank import run_rank
from turnout.launch.reporter import Reporter
from turnout.recipe.recipe import Choice, load_recipe
from turnout.registry.discovery import Offer
from turnout.registry.hooks import Component
from turnout.testing.fixtures import NotChecked, expect
from turnout.testing.lab import Lab

_STEPS, _BREAK = 12, 8
_SETTINGS = (
    "model={n_layers: 2, n_heads: 2, d_model: 32, seq_len: 32}",
    f"train={{steps: {_STEPS}, global_batch: 4}}",
    *("device=cpu", "data.val_fraction=0.1", "eval.every=2", "checkpoint.every=4", "optimizer.lr=0.01"),
)
_TEXT = "".join(f"{number} and {number % 7} make {number + number % 7}.\n" for number in range(200))

Outcome = dict[str, Any]
"""Each value of each line, as `NAME at step STEP`, and the callback's last state."""


def leaves_the_run_alone(callback: Callback, lab: Lab) -> None:
    """A run with it has the losses of a run without it, and PyTorch's settings stay as they were."""
    with _folder() as folder:
        plain, settings = _train(None, folder, "plain"), _settings()
        try:
            watched, after = _train(callback, folder, "watched"), _settings()
        finally:
            _restore(*settings)
    expect(after == settings, "It changes PyTorch's default dtype, matmul precision, threads or grad mode. Undo that.")
    for name in (name for name in plain if name in watched):
        expect(watched[name] == plain[name], f"{name} is {watched[name]}, and {plain[name]} without the callback.")


def survives_a_resume(callback: Callback, lab: Lab) -> None:
    """Its figures and its state after a resume are those of a run with no break."""
    with _folder() as folder:
        expected = _repeatable(callback, folder)
        _train(callback, folder, "resumed", f"train.stop_at={_BREAK}")
        found = _train(callback, folder, "resumed")
    advice = "Keep what it remembers in run.state: its attributes start anew with each launch."
    for name, value in expected.items():
        expect(found.get(name) == value, f"{name} is {found.get(name)} after a resume, and else {value}. {advice}")


def works_on_several_ranks(callback: Callback, lab: Lab) -> None:
    """On two ranks it logs what it logs on one."""
    with _folder() as folder:
        expected = _repeatable(callback, folder)
        lab.on_ranks(2, _train_as_a_rank, callback, folder)
        found = _outcome(folder / "sharded")
    for name, value in expected.items():
        if " at step " in name:
            close = isinstance(value, float) and math.isclose(found.get(name) or 0, value, rel_tol=1e-2, abs_tol=1e-4)
            expect(close or found.get(name) == value, f"{name} is {found.get(name)} on two ranks, and {value} on one.")


def _repeatable(callback: Callback, folder: Path) -> Outcome:
    """What two runs agree on, which leaves out a time or a random number."""
    first, second = (_train(callback, folder, name) for name in ("first", "second"))
    return {name: value for name, value in first.items() if name in second and second[name] == value}


def _train_as_a_rank(callback: Callback, folder: Path, lab: Lab) -> None:
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    try:
        _launch(callback, folder, "sharded")
    finally:
        del os.environ["RANK"], os.environ["WORLD_SIZE"]


def _train(callback: Callback | None, folder: Path, name: str, *overrides: str) -> Outcome:
    _launch(callback, folder, name, *overrides)
    return _outcome(folder / name)


def _launch(callback: Callback | None, folder: Path, name: str, *overrides: str) -> None:
    paths = f"data.train={folder / 'text.txt'}", f"run_dir={folder / name}"
    recipe = load_recipe("reference", [*_SETTINGS, *paths, *overrides])
    if callback is not None:
        often = callback.model_copy(update={"every": 2} if isinstance(callback, PeriodicCallback) else {})
        offer = Offer("callback", Component(type(callback).__name__, "", type(callback)), "checked", "checked")
        recipe = replace(recipe, callbacks=(Choice(offer, often),))
    try:
        run_rank(recipe, Reporter(), live_model)
    except UserError as error:
        if not (folder / name).exists():  # Its own `check` has refused the run.
            raise NotChecked(f"it refuses a run of {_STEPS} steps on bytes: {error}") from error
        raise


def _outcome(run_dir: Path) -> Outcome:
    run = RunFolder(run_dir)
    lines = run.read_metrics()
    values = {f"{key} at step {line['step']}": line[key] for line in lines for key in line if key != "step_seconds"}
    states = State.read(list_checkpoints(run.checkpoints)[-1]).callbacks.values()
    return values | {f"run.state[{key!r}]": value for kept in states for key, value in kept["state"].items()}


@contextmanager
def _folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="turnout-verify-") as folder:
        Path(folder, "text.txt").write_text(_TEXT, encoding="utf-8")
        yield Path(folder)


def _settings() -> tuple[torch.dtype, str, int, bool]:
    precision = torch.get_float32_matmul_precision()
    return torch.get_default_dtype(), precision, torch.get_num_threads(), torch.is_grad_enabled()


def _restore(dtype: torch.dtype, precision: str, threads: int, grad: bool) -> None:
    torch.set_default_dtype(dtype)
    torch.set_float32_matmul_precision(precision)
    torch.set_num_threads(threads)
    torch.set_grad_enabled(grad)


CHECKS = (leaves_the_run_alone, survives_a_resume, works_on_several_ranks)
