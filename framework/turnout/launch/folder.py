"""The run folder: its lock, its resolved recipe and its metrics. Only rank 0 writes these."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from turnout.base.errors import UserError
from turnout.base.locks import exclusive
from turnout.base.storage import is_url, reading, replace_text
from turnout.checkpoints.format import MANIFEST
from turnout.checkpoints.store import METRICS, RECIPE, CheckpointStore
from turnout.launch.reporter import Summary
from turnout.recipe.document import to_yaml

_RECIPE_HEADER = "# The recipe as Turnout resolved it for the latest launch of this run.\n"
_LOCK_SECONDS = 2
"""Long enough for the ranks of a launcher that was killed to notice and go."""
_HARMLESS = re.compile(
    r"\..*|.*~|#.*#|Thumbs\.db|desktop\.ini|Icon\r|__MACOSX|@eaDir|lost\+found|.*\.(log|out|err)", re.IGNORECASE
)
"""What editors, file managers and file systems leave in a folder, and the log that a launch may be sent to."""


@dataclass(frozen=True)
class RunFolder(CheckpointStore):
    @property
    def recipe(self) -> Path:
        return self.desk / RECIPE

    @property
    def metrics(self) -> Path:
        return self.desk / METRICS

    @property
    def summary(self) -> Path:
        return self.desk / "summary.json"

    @contextmanager
    def locked(self) -> Iterator[Callable[[], bool]]:
        """Hold the folder, which is made if need be, and give a test of whether it is still held."""
        lock = self.path / ".lock"
        with ExitStack() as stack:
            with self._writing():
                self._refuse_foreign()
                existed = self.path.exists()
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    held = stack.enter_context(exclusive(lock, _LOCK_SECONDS))
                except TimeoutError:
                    raise UserError(
                        f"run_dir: {self.path} is in use by another process. Stop it, or choose another."
                    ) from None
            if not existed and not is_url(self.path):
                stack.callback(self._remove_unless_begun)
            yield held

    def begin(self, resolved: Mapping[str, Any], step: int, damaged: Mapping[Path, str], new: bool) -> list[str]:
        """Make the folder ready for the lines after `step`, and say what was set aside for that."""
        with self._writing():
            self.remove_drafts()
            # First, since it marks the folder as a run's. `run_dir: .` keeps the recipe true when the folder moves.
            replace_text(self.recipe, _RECIPE_HEADER + to_yaml({**resolved, "run_dir": "."}))
            notes = [
                f"Warning: {path.name} is damaged ({reason}). It is set aside as {_set_aside(path, 'damaged').name}."
                for path, reason in damaged.items()
            ]
            if new and self.metrics.exists() and self.metrics.stat().st_size:
                kept = _set_aside(self.metrics, "unsaved").name
                notes.append(f"An earlier launch ended before its first checkpoint. Its metrics are now in {kept}.")
            with self.metrics.open("a+b") as file:
                file.seek(0)
                file.truncate(sum(len(line) for line, _ in _lines_through(file, step)))
        return notes

    def write_summary(self, summary: Summary) -> str | None:
        """Returns a warning if that cannot be done."""
        try:
            replace_text(self.summary, summary.to_json())
        except OSError as error:
            return f"Warning: could not write {self.summary}: {error.strerror}."
        return None

    def line_of(self, step: int) -> dict[str, Any] | None:
        """A step's metrics, if they were written."""
        if not self.metrics.exists():
            return None
        with reading(self.metrics), self.metrics.open("rb") as file:
            return next((metrics for _, metrics in _lines_through(file, step) if metrics["step"] == step), None)

    def read_metrics(self) -> list[dict[str, Any]]:
        """Each step's line, without a last one that is still being written."""
        if not self.metrics.exists():
            return []
        with self.metrics.open("rb") as file:
            return [metrics for _, metrics in _lines_through(file, float("inf"))]

    def _refuse_foreign(self) -> None:
        """A run's own folder may gain any files. A new run needs one with nothing that it could overwrite or prune."""
        if self.recipe.exists():
            with self.recipe.open("rb") as file:
                if _RECIPE_HEADER.strip().encode() not in file.read(1024):
                    raise UserError(
                        f"run_dir: {self.path} has a recipe.yaml that Turnout did not write. Choose another."
                    )
        elif self.path.is_dir() and not (self.was_saved or any(self.checkpoints.glob(f"step-*/{MANIFEST}"))):
            names = (path.name for path in self.path.iterdir() if not _is_empty_folder(path))
            if foreign := sorted(name for name in names if not _HARMLESS.fullmatch(name)):
                raise UserError(
                    f"run_dir: {self.path} is not a run, and holds other files, such as {foreign[0]}. "
                    "Choose a new or empty folder."
                )

    def _remove_unless_begun(self) -> None:
        """A launch that was refused leaves nothing behind."""
        if not self.recipe.exists():
            with suppress(OSError):
                (self.path / ".lock").unlink(missing_ok=True)
                self.path.rmdir()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"run_dir: cannot write to {self.path}: {error.strerror}. Mend that, or choose another."
            ) from error


def _is_empty_folder(path: Path) -> bool:
    return not is_url(path) and path.is_dir() and os.access(path, os.R_OK) and not any(path.iterdir())


def _lines_through(lines: Iterator[bytes], step: float) -> Iterator[tuple[bytes, dict[str, Any]]]:
    reached = 0
    for number, line in enumerate(lines, start=1):
        try:
            if not line.endswith(b"\n") or (metrics := json.loads(line))["step"] > step:
                return
        except (ValueError, KeyError, TypeError):
            # A crash leaves its torn line after the last checkpoint. One before that was edited.
            if reached < step < float("inf"):
                raise UserError(f"Line {number} of the run's metrics.jsonl is damaged. Mend or delete it.") from None
            return
        reached = metrics["step"]
        yield line, metrics


def _set_aside(path: Path, prefix: str) -> Path:
    names = (path.with_name(f"{prefix}-{number}-{path.name}") for number in count(1))
    return path.rename(next(name for name in names if not name.exists()))
