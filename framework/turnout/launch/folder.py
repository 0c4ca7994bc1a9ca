"""The run folder: its lock, its resolved recipe and its metrics. Only rank 0 writes these."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import filelock

from turnout.base.errors import UserError
from turnout.base.storage import DRAFT, replace_text
from turnout.checkpoints.store import METRICS, RECIPE, CheckpointStore
from turnout.recipe.document import to_yaml

_RECIPE_HEADER = "# The recipe as Turnout resolved it for the latest launch of this run.\n"
_LOCK_SECONDS = 2
"""Long enough for the ranks of a launcher that was killed to notice and go."""


@dataclass(frozen=True)
class RunFolder(CheckpointStore):
    @property
    def recipe(self) -> Path:
        return self.path / RECIPE

    @property
    def metrics(self) -> Path:
        return self.path / METRICS

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder, which is made if need be. The system frees the lock however the process ends."""
        if self.recipe.exists() and not self.recipe.read_bytes().startswith(_RECIPE_HEADER.encode()):
            raise UserError(f"run_dir: {self.path} has a recipe.yaml that Turnout did not write. Choose another.")
        lock, existed = filelock.FileLock(self.path / ".lock"), self.path.exists()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=_LOCK_SECONDS)
        except filelock.Timeout:
            raise UserError(f"run_dir: {self.path} is in use by another process. Stop it, or choose another.") from None
        except OSError as error:
            raise UserError(f"run_dir: cannot write to {self.path}: {error.strerror}. Choose another.") from error
        try:
            yield
        finally:
            if not existed and not self.recipe.exists():
                # The launch was refused before it began, and leaves nothing behind.
                with suppress(OSError):
                    Path(lock.lock_file).unlink()
                    self.path.rmdir()
            lock.release()

    def begin(self, resolved: Mapping[str, Any], step: int, damaged: Mapping[Path, str]) -> list[str]:
        """Make the folder ready for the steps after `step`, and say what was set aside for that."""
        notes = [
            f"Warning: {path.name} is damaged ({reason}). It is set aside as {_set_aside(path, 'damaged').name}."
            for path, reason in damaged.items()
        ]
        for draft in self.checkpoints.glob(f"{DRAFT}*"):
            shutil.rmtree(draft, ignore_errors=True)
        if step == 0 and self.metrics.exists() and self.metrics.stat().st_size:
            kept = _set_aside(self.metrics, "unsaved").name
            notes.append(f"An earlier launch ended before its first checkpoint. Its metrics are now in {kept}.")
        with self.metrics.open("a+b") as file:
            file.seek(0)
            file.truncate(sum(len(line) for line, _ in _lines_through(file, step)))
        # `run_dir: .` keeps the recipe true when the folder moves.
        replace_text(self.recipe, _RECIPE_HEADER + to_yaml({**resolved, "run_dir": "."}))
        return notes

    def read_metrics(self) -> list[dict[str, Any]]:
        """Each step's line, without a last one that is still being written."""
        if not self.metrics.exists():
            return []
        with self.metrics.open("rb") as file:
            return [metrics for _, metrics in _lines_through(file, float("inf"))]


def _lines_through(lines: Iterator[bytes], step: float) -> Iterator[tuple[bytes, dict[str, Any]]]:
    for number, line in enumerate(lines, start=1):
        try:
            metrics = json.loads(line)
            if not line.endswith(b"\n") or metrics["step"] > step:
                return
        except (ValueError, KeyError, TypeError):
            # A crash leaves its torn line after the last checkpoint. One before that was edited.
            if number <= step < float("inf"):
                raise UserError(f"Line {number} of the run's metrics.jsonl is damaged. Mend or delete it.") from None
            return
        yield line, metrics


def _set_aside(path: Path, prefix: str) -> Path:
    names = (path.with_name(f"{prefix}-{number}-{path.name}") for number in count(1))
    return path.rename(next(name for name in names if not name.exists()))
