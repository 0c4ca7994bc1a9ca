"""A launch's steps on their way from the device to the metrics and to checkpoints.

The loop calls this. When the loop is stuck, another thread calls `close`, so nothing here holds a lock while it waits
for a device, a rank or a plugin.
"""

import threading
import time
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

from turnout.base.errors import RunError
from turnout.checkpoints.format import State, checkpoint_name, list_checkpoints
from turnout.checkpoints.pruning import Retention
from turnout.checkpoints.saver import Saver, Snapshot
from turnout.training import resume
from turnout.training.assembly import Job
from turnout.training.callback_records import CallbackRecords
from turnout.training.clock import SAVE, STOP
from turnout.training.health import Health, SkipLimit
from turnout.training.position import Position
from turnout.training.step import PendingStep

Metrics = dict[str, Any]


class Audience(Protocol):
    """Whoever keeps and shows the metrics."""

    def write(self, metrics: Mapping[str, Any]) -> None:
        """Keep a step's line. This runs no plugin, and does not fail."""

    def announce(self) -> None:
        """Show and log the lines that are new."""

    def note(self, text: str) -> None: ...


class Halted(Exception):
    """The run is being ended from outside the loop, for a cause that is known there."""


class Ledger:
    """All ranks keep one, and make the same calls."""

    def __init__(
        self,
        job: Job,
        run_id: str,
        saved: State | None,
        line: Metrics,
        recorded: bool,
        saver: Saver,
        audience: Audience,
    ) -> None:
        """`line` is the saved step's. It is `recorded` unless the launch that saved ended before completing it."""
        self.first, self.first_line = saved.step if saved else 0, line
        self.desk = saver.store.desk
        self.callbacks = CallbackRecords(job.plan, saved)
        self.step_metrics: Collection[str] = ()
        """The names that the step itself gives."""
        self._figures: dict[int, Metrics] = {}
        """What callbacks have logged for steps that are yet to be read."""
        self.position = Position(self.first, job.plan.device.torch)
        self.health = Health(**saved.health) if saved else Health()
        self._seconds = saved.progress.seconds if saved and saved.progress else 0.0
        self.latest: Metrics = {} if recorded else line
        """The line of the last step that was read."""
        self.stopping = False
        """Whether some rank has been asked to stop, and all ranks know it."""
        self.save_wanted = False
        """Whether all ranks know that a save is due by the clock."""
        self.halted, self.beats = False, 0
        self._job, self._run_id, self._saver, self._audience = job, run_id, saver, audience
        self._skips = SkipLimit(job.plan.recipe.settings.train.max_skipped_steps)
        self._pending: deque[tuple[int, PendingStep]] = deque()
        self._unwritten = deque([] if recorded else [line])
        self._lock, self._clock = threading.Lock(), time.perf_counter()
        self._unpruned: int | None = None
        self._saved: int | None = None
        self._warned, self._told_diverged = 0, False

    def beat(self) -> None:
        """Show that the loop is alive, and leave it if the run is being ended."""
        self.beats += 1
        if self.halted:
            raise Halted("it made no progress")

    def restart_clock(self) -> None:
        """Leave the time since the last step out of the next step's."""
        self._clock = time.perf_counter()

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Leave the time in this context out of the step's."""
        clock, began = self._clock, time.perf_counter()
        yield
        self._clock = time.perf_counter() - (began - clock if self._clock == clock else 0)

    def annotate(self, step: int, figures: Metrics) -> None:
        """Add to the line of the latest step, or of a later one."""
        with self._lock:
            (self.latest if self.latest.get("step") == step else self._figures.setdefault(step, {})).update(figures)

    def checkpoint_of(self, step: int) -> Path | None:
        """Waits for any save. None if the step has no checkpoint."""
        self._saver.wait()
        return self._saver.store.checkpoints / checkpoint_name(step) if step in (self.first, self._saved) else None

    def add(self, step: int, pending: PendingStep) -> None:
        self._pending.append((step, pending))
        self.position.mark(step)
        self.beat()

    def read(self, through: int) -> None:
        """Wait for the device to finish the steps up to this one."""
        for step, pending in self._pending.copy():
            if step > through:
                return
            outcome, now = pending.outcome(), time.perf_counter()
            with self._lock:
                if self._pending and self._pending[0][0] == step:
                    self._pending.popleft()
                    counts = {"tokens": self._job.plan.tokens_through(step), "step_seconds": now - self._clock}
                    self.latest, self._clock = outcome.metrics | counts | self._figures.pop(step, {}), now
                    self.step_metrics = outcome.metrics.keys()
                    self._seconds += counts["step_seconds"]
                    self.stopping |= outcome.wishes >= STOP
                    self.save_wanted |= bool(outcome.wishes & SAVE)
                    self.health.add(step, self.latest["loss"])
                    self._skips.add(self.latest)
                    self._unwritten.append(self.latest)

    def save(self, *, last: bool) -> None:
        """Start to save the latest step. After the `last`, nothing changes the weights."""
        line, self.save_wanted = dict(self.latest), False
        # Weights that give no finite loss must not be the ones that a resume finds.
        if not line or line["step"] == self.first or line["loss"] is None:
            return
        self._write(line["step"] - 1)
        self._saver.wait()
        self._prune_when_proven()
        self._saver.save(line["step"], lambda: self._snapshot(line, copy=not last))
        self._unpruned = self._saved = line["step"]

    def record(self, *, last: bool = False) -> None:
        """Pass on the lines that were read. Raises if the run cannot go on, or would go on unprotected."""
        self.beat()
        self._write(self.latest.get("step", 0))
        self._announce(diverged=self.health.diverged)
        if not self._saver.writing:
            self._saver.wait()
            self._prune_when_proven()
        self._skips.check(self.latest, last=last)

    def close(self, step: int, *, failed: bool, idle: bool) -> bool:
        """The way out of every launch: record and save the steps up to `step`, and say whether that one is saved.

        `idle` says that the loop has ended on this rank, and so cannot change the weights.
        """
        self.read(step)
        self._write(step)
        if failed:
            with suppress(RunError):  # A save that failed is worth another try.
                self._saver.wait()
        self.save(last=idle)
        self._saver.wait()
        # The newest weights may be what made a run fail.
        if not failed:
            self._saver.prune(self._retention()).result()
        return step > self.first and self.latest["loss"] is not None

    def sum_up(self) -> None:
        """Say all that is left to say."""
        self._announce(diverged=self.health.ends_badly, again=True)

    @property
    def saving(self) -> bool:
        return self._saver.writing

    def _write(self, through: int) -> None:
        with self._lock:
            while self._unwritten and self._unwritten[0]["step"] <= through:
                self._audience.write(self._unwritten.popleft())

    def _announce(self, *, diverged: bool, again: bool = False) -> None:
        self._audience.announce()
        for warning in self._saver.warnings[self._warned :]:
            self._warned += 1
            self._audience.note(warning)
        if diverged and (again or not self._told_diverged):
            self._audience.note(self._divergence())
        elif self._told_diverged and not diverged:
            self._audience.note(f"At step {self.health.step} the loss is back where it was before the run diverged.")
        self._told_diverged = diverged

    def _divergence(self) -> str:
        health = self.health
        now = "not finite" if health.loss is None else f"{health.loss:.4g}"
        text = f"Warning: the run has diverged after step {health.good_step}. The loss was {health.best:.4g} at best, "
        text += f"and is {now} at step {health.step}."
        if kept := self._retention().before_the_blow_up(list_checkpoints(self._saver.store.checkpoints)):
            text += f" {kept[0]} is kept. To go on from it, move the later checkpoints away and lower optimizer.lr."
        return text

    def _prune_when_proven(self) -> None:
        """A checkpoint pushes older ones out only when the next step's loss has shown what its weights are worth."""
        if self._unpruned is not None and self.health.step > self._unpruned:
            self._unpruned = None
            self._saver.prune(self._retention())

    def _retention(self) -> Retention:
        settings = self._job.plan.recipe.settings.checkpoint
        return Retention(settings.keep, self.health.good_through, settings.keep_every, settings.keep_best)

    def _snapshot(self, line: Metrics, *, copy: bool) -> Snapshot:
        snapshot = Snapshot.take(self.state_of(line), self._job.shards_to_save, copy=copy)
        if self.position.step != line["step"]:
            raise RunError("the next step changed the weights while they were being copied")
        return snapshot

    def state_of(self, line: Metrics) -> State:
        """What a checkpoint of the line's step records."""
        job, plan = self._job, self._job.plan
        return State(
            step=line["step"],
            run_id=self._run_id,
            shape=plan.shape,
            parameters=job.parameters,
            block_layout=plan.block.layout,
            identity=resume.identity(plan),
            recipe=plan.to_dict(),
            mixins={plan.mixin.name: job.optimizer.mixin.state_dict()},
            tallies=job.tallies.state(),
            partitioner=job.partitioner.state_dict(),
            data=plan.data.record(),
            metrics=line,
            health=asdict(self.health),
            adaptation=job.adaptation,
            written=plan.recipe.written(),
            progress=plan.progress(line["step"], self._seconds),
            parent=plan.parent,
            callbacks=self.callbacks.to_save(line["step"]),
        )
