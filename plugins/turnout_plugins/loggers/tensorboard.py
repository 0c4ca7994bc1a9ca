"""Metrics as TensorBoard scalars."""

__lazy_modules__ = ["torch.utils.tensorboard"]

import math
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import PositiveInt
from torch.utils.tensorboard import SummaryWriter

from turnout.api import Logger, RecipePath, RunInfo
from turnout_plugins.loggers.extra import NeedsExtra


class TensorBoard(NeedsExtra):
    """Writes each metric as a scalar, and the resolved recipe as text."""

    library = "tensorboard"

    log_dir: RecipePath | None = None
    """A folder for many runs, in which each gets its own. By default the events go to `tensorboard` in the run's."""
    flush_seconds: PositiveInt = 10
    """The longest that a step waits to be written."""

    def build(self, run: RunInfo) -> Logger:
        folder = self.log_dir / f"{run.folder.name}-{run.run_id}" if self.log_dir else run.folder / "tensorboard"
        return _Events(folder, run, self.flush_seconds)


class _Events(Logger):
    def __init__(self, folder: Path, run: RunInfo, flush_seconds: int) -> None:
        # `purge_step` hides the steps that a lost launch logged after its last checkpoint.
        self._writer = SummaryWriter(str(folder), purge_step=run.first_step, flush_secs=flush_seconds)
        # TensorBoard reads text as Markdown, which leaves an indented block as it is.
        recipe = textwrap.indent(yaml.safe_dump(dict(run.recipe), sort_keys=False), "    ")
        self._writer.add_text("recipe", recipe, run.first_step)

    def log(self, metrics: Mapping[str, Any]) -> None:
        for name, value in metrics.items():
            if name != "step":
                self._writer.add_scalar(name, math.nan if value is None else float(value), metrics["step"])

    def close(self) -> None:
        self._writer.close()
