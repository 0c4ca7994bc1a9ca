"""A logger gets each step's metrics, on rank 0. One that raises is reported and dropped, and the run goes on."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from turnout.contracts.options import Options


@dataclass(frozen=True)
class RunInfo:
    """The launch that a logger records."""

    folder: Path
    run_id: str
    """The same through every resume of a run."""
    recipe: Mapping[str, Any]
    """As `recipe.yaml` has it."""
    first_step: int
    """An earlier launch may have logged this step and later ones before it was lost."""


class Logger(ABC):
    @abstractmethod
    def log(self, metrics: Mapping[str, Any]) -> None:
        """Record one line of `metrics.jsonl`. A value that is not finite is None."""

    @abstractmethod
    def close(self) -> None:
        """Flush, at the end of the launch."""

    def end(self, status: int) -> None:
        """Close, given the launch's exit status: 0, or 1 or 2 if it failed, or 128 plus a signal that stopped it.

        After a failure, this and the last call of `log` may come from another thread, but never two calls at once.
        """
        self.close()


class LoggerBuilder(Options):
    """The contract of the `logger` kind."""

    @abstractmethod
    def build(self, run: RunInfo) -> Logger:
        """An open logger."""

    def check(self) -> None:
        """Raise `UserError` if this logger cannot work here, before the run has written anything."""
