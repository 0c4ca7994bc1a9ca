"""Rank 0's record of a launch: `metrics.jsonl`, the loggers and the reporter. Trouble with these ends no run."""

import json
from array import array
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from turnout.contracts.logger import Logger, LoggerBuilder, RunInfo
from turnout.launch.folder import RunFolder
from turnout.launch.reporter import Reporter
from turnout.recipe.recipe import Choice


class Journal:
    """Keeps the figures for a summary on every rank, and writes on the one that has a `RunInfo`."""

    def __init__(self, run: RunInfo | None, loggers: Sequence[Choice[LoggerBuilder]], reporter: Reporter) -> None:
        self.step_seconds, self.skipped = array("f"), 0
        self.note = reporter.note
        self.in_logger = False
        """Whether a logger is running now, and so cannot be called from another thread."""
        self._reporter = reporter
        self._loggers: list[tuple[str, Logger]] = []
        self._new: deque[Mapping[str, Any]] = deque()
        self._unwritten = bytearray()
        self._trouble: OSError | None = None
        self._warned = False
        self._file = None
        if run is None:
            return
        self._file = RunFolder(run.folder).metrics.open("ab", buffering=0)
        for choice in loggers:
            with self._calling(choice.name):
                self._loggers.append((choice.name, choice.options.build(run)))

    def write(self, metrics: Mapping[str, Any]) -> None:
        self.step_seconds.append(metrics["step_seconds"])
        self.skipped += metrics["skipped"]
        if self._file is not None:
            self._new.append(metrics)
            self._unwritten += json.dumps(metrics).encode() + b"\n"
            try:
                while self._unwritten:
                    del self._unwritten[: self._file.write(self._unwritten)]
            except OSError as error:
                self._trouble = error

    def announce(self) -> None:
        if self._trouble is not None and not self._warned:
            self._warned = True
            self.note(f"Warning: cannot write metrics.jsonl: {self._trouble.strerror}. Each step will try again.")
        while self._new:
            metrics = self._new.popleft()
            self._reporter.step(metrics)
            for entry in list(self._loggers):
                self._loggers.remove(entry)
                with self._calling(entry[0]):
                    entry[1].log(dict(metrics))
                    self._loggers.append(entry)

    def close(self, status: int) -> None:
        """End the record of a launch that will exit with this status."""
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):
                file.close()
            if lost := self._unwritten.count(b"\n"):
                self.note(f"Warning: metrics.jsonl lacks the last {lost} step(s): {self._trouble}")
        while self._loggers:
            name, logger = self._loggers.pop(0)
            with self._calling(name):
                logger.end(status)

    @contextmanager
    def _calling(self, name: str) -> Iterator[None]:
        self.in_logger = True
        try:
            yield
        except (Exception, SystemExit) as error:
            self.note(f"Warning: the run goes on without the logger {name}: {type(error).__name__}: {error}")
        finally:
            self.in_logger = False
