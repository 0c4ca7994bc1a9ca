"""Metrics on Weights & Biases."""

__lazy_modules__ = ["wandb"]

import math
import queue
import threading
from collections.abc import Mapping
from typing import Any, Literal

import wandb

from turnout.api import Auto, Logger, RunInfo
from turnout_plugins.loggers.extra import NeedsExtra

FINISH_SECONDS = 60.0
"""How long the end of a launch waits for uploads. What is left stays in the run's folder, for `wandb sync`."""
_MOST_WAITING = 100_000


class WandB(NeedsExtra):
    """Sends the metrics and the resolved recipe. All launches of a run are one W&B run."""

    library = "wandb"

    project: str | None = None
    """By default `$WANDB_PROJECT`, or else `turnout`."""
    entity: str | None = None
    """The team or user. By default, W&B's own choice."""
    run_name: str | None = None
    """By default `$WANDB_NAME`, or else the name of the run's folder."""
    group: str | None = None
    """A name under which W&B shows runs together."""
    tags: tuple[str, ...] = ()
    """Labels for the run."""
    mode: Literal["online", "offline"] | Auto = "auto"
    """`offline` keeps the run in `wandb` in the run's folder. `auto` follows `$WANDB_MODE` and W&B's own settings."""

    def build(self, run: RunInfo) -> Logger:
        return _Run(self, run)


class _Run(Logger):
    """W&B's `log` and `finish` wait for its service process, and that for the network. So a thread calls them."""

    def __init__(self, options: WandB, run: RunInfo) -> None:
        configured = wandb.setup().settings
        mode = None if options.mode == "auto" else options.mode
        self._run = wandb.init(
            project=options.project or configured.project or "turnout",
            entity=options.entity,
            name=options.run_name or configured.run_name or run.folder.name,
            group=options.group,
            tags=options.tags or None,
            mode=mode,
            dir=run.folder,
            id=run.run_id,
            resume="allow" if (mode or configured.mode) == "online" else None,
            # A run that the caller has open stays the caller's.
            reinit="create_new",
            # The terminal's output, the code and its uncommitted changes stay on this machine.
            settings=wandb.Settings(
                console="off", save_code=False, disable_git=True, quiet=True, finish_timeout=FINISH_SECONDS
            ),
        )
        self._run.config.update(dict(run.recipe), allow_val_change=True)  # type: ignore[no-untyped-call]
        # W&B drops a row whose own step is not the highest so far, as those after a resume may not be.
        self._run.define_metric("*", step_metric="step")
        self._waiting: queue.SimpleQueue[Mapping[str, Any] | int] = queue.SimpleQueue()
        self._error: Exception | None = None
        self._sender = threading.Thread(target=self._send, name="turnout-wandb", daemon=True)
        self._sender.start()

    def log(self, metrics: Mapping[str, Any]) -> None:
        if self._error is not None:
            raise self._error
        if self._waiting.qsize() >= _MOST_WAITING:
            raise TimeoutError(f"W&B is {_MOST_WAITING:,} steps behind.")
        self._waiting.put(metrics)

    def close(self) -> None:
        self.end(0)

    def end(self, status: int) -> None:
        self._waiting.put(status)
        self._sender.join(1.1 * FINISH_SECONDS)
        if self._sender.is_alive():
            raise TimeoutError(f"W&B did not finish within {FINISH_SECONDS:g} seconds. `wandb sync` sends what it has.")
        if self._error is not None:
            raise self._error

    def _send(self) -> None:
        """Each step's metrics, and at last the exit status, of which any but 0 shows the run as failed."""
        try:
            while not isinstance(item := self._waiting.get(), int):
                # W&B plots no booleans, and `+ 0` makes numbers of them.
                self._run.log({name: math.nan if value is None else value + 0 for name, value in item.items()})
            self._run.finish(exit_code=item)
        except Exception as error:
            self._error = error
