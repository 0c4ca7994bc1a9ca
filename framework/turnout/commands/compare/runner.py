"""Training one trial in processes of its own, so that its peak memory and its failures are its own too."""

import json
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.text import Text

from turnout.base.errors import UserError
from turnout.base.terminal import printable
from turnout.commands.compare.trials import Trial
from turnout.launch.folder import RunFolder
from turnout.launch.launcher import launch
from turnout.launch.reporter import Summary
from turnout.training.inheritance import load_run_recipe

_SECONDS_BETWEEN_LINES = 30


def saved_step(trial: Trial) -> int:
    """The step at which the trial's last complete launch left it."""
    summary = RunFolder(trial.folder).summary
    return Summary.from_json(summary.read_bytes()).step if summary.exists() else 0


def run_trial(trial: Trial, recipe: str, overrides: Sequence[str]) -> None:
    """Make the launches that are left. `overrides` are those that all variants share."""
    overrides = [*overrides, *trial.variant.overrides]
    arguments = ["train", "--quiet", "--", recipe, *overrides, f"seed={trial.seed}", f"run_dir={trial.folder}"]
    for part in trial.launches:
        if saved_step(trial) < part.stop:
            if load_run_recipe(recipe, overrides).to_dict() != trial.recipe:
                raise UserError(f"{recipe} changed while the comparison ran. Undo that, or run the command again.")
            stop = [] if part is trial.launches[-1] else [f"train.stop_at={part.stop}"]
            launch([*arguments, *stop], trial.variant.nproc, part.nodes)


@contextmanager
def progress(trial: Trial, label: str, say: Callable[[str], None]) -> Iterator[None]:
    """Show how far a trial is, from its metrics file: on one line in a terminal, and now and then in a pipe."""
    metrics, done = RunFolder(trial.folder).metrics, threading.Event()

    def position() -> str:
        step = _last_step(metrics)
        return f"{label}: step {step}/{trial.launches[-1].stop}" if step else f"{label}: starting"

    def watch() -> None:
        if not sys.stdout.isatty():
            while not done.wait(_SECONDS_BETWEEN_LINES):
                say(position())
            return
        # Seldom, since the trial is being timed.
        with Console().status(Text(printable(position())), refresh_per_second=2) as status:
            while not done.wait(0.5):
                status.update(Text(printable(position())))

    watcher = threading.Thread(target=watch, name="progress")
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _last_step(metrics: Path) -> int:
    """From the end of the file alone, which a long run makes large."""
    try:
        with metrics.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 4096))
            return int(json.loads(file.read().split(b"\n")[-2])["step"])
    except (OSError, IndexError, ValueError):
        return 0
