"""Checks of a logger."""

import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from turnout.base.errors import UserError
from turnout.contracts.logger import Logger, LoggerBuilder, RunInfo
from turnout.testing.fixtures import NotChecked, Violation, expect
from turnout.testing.lab import Lab

_LINE = {"loss": 4.2, "grad_norm": 1.5, "lr": 1e-3, "skipped": False, "loss_scale": 1.0, "step_seconds": 0.1}
_STEPS: dict[str, dict[str, Any]] = {
    "a plain step": {},
    "an overflow, whose loss and grad_norm are None": {"loss": None, "grad_norm": None, "skipped": True},
    "a step with val_loss and a block's own term, which others lack": {"val_loss": 4.1, "gate_loss": 0.01},
}


def records_any_run(builder: LoggerBuilder, lab: Lab) -> None:
    """It takes every kind of step, leaves the metrics as they are, ends from another thread, and opens on a resume."""
    if not lab.live:
        raise NotChecked("it would record made-up steps wherever it sends a run's. Allow that with --live.")
    try:
        builder.check()
    except UserError as error:
        raise NotChecked(str(error)) from error
    run_id = uuid.uuid4().hex[:8]
    with tempfile.TemporaryDirectory(prefix="turnout-verify-") as folder, ThreadPoolExecutor(1) as other_thread:
        for first_step in (1, 3):
            try:
                logger = builder.build(RunInfo(Path(folder), run_id, {"seed": 0, "model": {"n_layers": 2}}, first_step))
            except FileExistsError as error:
                raise Violation(f"It cannot open the same run again, as a resume does: {error}") from error
            try:
                _log_steps(logger, first_step)
            finally:
                other_thread.submit(logger.end, 0).result()


def _log_steps(logger: Logger, first_step: int) -> None:
    for step, (name, changes) in enumerate(_STEPS.items(), first_step):
        line = {"step": step} | _LINE | changes
        try:
            logger.log(given := dict(line))
        except Exception as error:
            raise Violation(f"For {name}, log raised {type(error).__name__}: {error}") from error
        expect(given == line, "log changed the metrics, which other loggers get too. Work on a copy.")


CHECKS = (records_any_run,)
