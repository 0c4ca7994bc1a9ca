"""Which checkpoints a run keeps, and removing the others."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from turnout.base.errors import UserError
from turnout.checkpoints.format import Checkpoint, State, list_checkpoints, step_of
from turnout.checkpoints.store import METRICS, CheckpointStore

_ADAPTED_BY = "adapted-by.txt"


@dataclass(frozen=True)
class Retention:
    """The reasons to keep a checkpoint. Any one is enough."""

    newest: int
    good_through: int | None = None
    """If the loss has since got worse, the last step at which it was good."""
    every: int = 0
    """The steps between milestones, or 0 for none."""
    best: int = 0
    """How many to keep for their validation loss."""

    def keeps(self, store: CheckpointStore, paths: list[Path]) -> Iterator[Path]:
        """Of a run's checkpoints, oldest first."""
        yield from paths[-self.newest :]
        yield from self.before_the_blow_up(paths)
        yield from (path for path in paths if (path / _ADAPTED_BY).exists())
        states = {}
        for path in paths:
            try:
                states[path] = State.read(path)
            except (FileNotFoundError, ValueError):
                continue
            except OSError:
                yield path  # What cannot be read now may be anything.
        yield from (path for path, state in states.items() if self._is_milestone(state))
        if self.best:
            yield from self._lowest(states, _validation_losses(store))

    def before_the_blow_up(self, paths: list[Path]) -> list[Path]:
        """A step's loss comes before its update, so the last good step's own checkpoint may be good or bad."""
        if self.good_through is None:
            return []
        earlier = [path for path in paths if step_of(path) < self.good_through]
        return earlier[-1:] + [path for path in paths if step_of(path) == self.good_through]

    def _is_milestone(self, state: State) -> bool:
        """One that was saved as a milestone stays one, whatever later launches ask.

        So does a finished model, which an extended run's schedule never passes through again.
        """
        intervals = self.every, state.recipe["checkpoint"].get("keep_every")
        return state.finished or any(every and state.step % every == 0 for every in intervals)

    def _lowest(self, states: Mapping[Path, State], losses: Mapping[int, float]) -> Iterator[Path]:
        """Losses compare only on the same tokens, so a run whose validation changed keeps the best under each."""
        rivals = defaultdict(list)
        for path, state in states.items():
            if state.step in losses:
                tokens = state.data.get("val"), state.recipe["eval"].get("max_tokens")
                rivals[tokens].append((losses[state.step], path))
        return (path for scored in rivals.values() for _, path in sorted(scored)[: self.best])


def prune(store: CheckpointStore, retention: Retention) -> Iterator[str]:
    """Remove what there is no reason to keep, and yield a warning for each that cannot be removed."""
    paths = list_checkpoints(store.checkpoints)
    for path in sorted(set(paths).difference(retention.keeps(store, paths))):
        try:
            store.remove(path)
        except BlockingIOError:
            continue  # Someone is reading it, and a later save will prune it.
        except OSError as error:
            yield f"Warning: could not prune {path}: {error.strerror or error}. The run goes on."


def keep_as_base(saved: Checkpoint, run_dir: Path) -> None:
    """Mark a checkpoint that holds the frozen weights of another run, so that its own never prunes it."""
    # Pruning spares a finished run's anyway. And a folder that this launch cannot write to is no reason to refuse it.
    if not saved.state.finished:
        with suppress(OSError, UserError):
            earlier = mark.read_bytes() if (mark := saved.path / _ADAPTED_BY).exists() else b""
            mark.write_bytes(earlier + os.fsencode(f"{run_dir}\n"))


def _validation_losses(store: CheckpointStore) -> dict[int, float]:
    """By step. A checkpoint is saved before its step is evaluated, so only the metrics have these."""
    losses = {}
    with (store.desk / METRICS).open("rb") as file:
        for line in file:
            if b'"val_loss"' in line:
                with suppress(ValueError):  # The last line may be half written.
                    metrics = json.loads(line)
                    losses[metrics["step"]] = metrics["val_loss"]
    return {step: loss for step, loss in losses.items() if loss is not None}
