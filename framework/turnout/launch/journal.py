"""Rank 0's record of a launch: `metrics.jsonl`, the loggers and the reporter."""

import json
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, Self

from turnout.base.errors import RunError
from turnout.contracts.logger import Logger, LoggerBuilder, RunInfo
from turnout.launch.folder import RunFolder
from turnout.launch.reporter import Reporter
from turnout.recipe.recipe import Choice


class Journal:
    """Keeps the figures for a summary on every rank, and writes on the one that has a `RunInfo`."""

    def __init__(self, run: RunInfo | None, loggers: Sequence[Choice[LoggerBuilder]], reporter: Reporter) -> None:
        self.latest: Mapping[str, Any] = {}
        self.step_seconds, self.skipped = array("f"), 0
        self._reporter = reporter
        self._loggers: list[tuple[str, Logger]] = []
        self._file = None
        if run is None:
            return
        for choice in loggers:
            try:
                self._loggers.append((choice.name, choice.options.build(run)))
            except Exception as error:
                self._report(choice.name, error)
        self._file = RunFolder(run.folder).metrics.open("ab")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for name, logger in self._loggers:
            try:
                logger.close()
            except Exception as error:
                self._report(name, error)
        if self._file is not None:
            # Each line was flushed as it came, and a flush that failed has been reported.
            self._file.raw.close()

    def record(self, metrics: Mapping[str, Any]) -> None:
        self.latest = metrics
        self.step_seconds.append(metrics["step_seconds"])
        self.skipped += metrics["skipped"]
        if self._file is None:
            return
        try:
            self._file.write(json.dumps(metrics).encode() + b"\n")
            self._file.flush()
        except OSError as error:
            raise RunError(f"Could not write {self._file.name}: {error}. Earlier checkpoints are kept.") from error
        self._reporter.step(metrics)
        for name, logger in list(self._loggers):
            try:
                logger.log(dict(metrics))
            except Exception as error:
                self._loggers.remove((name, logger))
                self._report(name, error)

    def _report(self, name: str, error: Exception) -> None:
        self._reporter.note(f"Warning: the run goes on without the logger {name}: {type(error).__name__}: {error}")
