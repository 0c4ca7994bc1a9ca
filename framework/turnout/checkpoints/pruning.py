"""Which checkpoints a run keeps, and removing the others."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from turnout.checkpoints.format import State, list_checkpoints, step_of
from turnout.checkpoints.store import CheckpointStore


@dataclass(frozen=True)
class Retention:
    """The reasons to keep a checkpoint. Any one is enough."""

    newest: int
    good_through: int | None = None
    """If the loss has since got worse, the last step at which it was good."""

    def keeps(self, paths: list[Path]) -> Iterator[Path]:
        """Of a run's checkpoints, oldest first."""
        yield from paths[-self.newest :]
        yield from self.before_the_blow_up(paths)
        yield from filter(_finished_a_run, paths[: -self.newest])

    def before_the_blow_up(self, paths: list[Path]) -> list[Path]:
        """A step's loss comes before its update, so the last good step's own checkpoint may be good or bad."""
        if self.good_through is None:
            return []
        earlier = [path for path in paths if step_of(path) < self.good_through]
        return earlier[-1:] + [path for path in paths if step_of(path) == self.good_through]


def prune(store: CheckpointStore, retention: Retention) -> Iterator[str]:
    """Remove what there is no reason to keep, and yield a warning for each that cannot be removed."""
    paths = list_checkpoints(store.checkpoints)
    for path in sorted(set(paths).difference(retention.keeps(paths))):
        try:
            store.remove(path)
        except BlockingIOError:
            continue  # Someone is reading it, and a later save will prune it.
        except OSError as error:
            yield f"Warning: could not prune {path}: {error.strerror or error}. The run goes on."


def _finished_a_run(path: Path) -> bool:
    """An extended run's schedule never passes through the annealed model that it once ended with."""
    try:
        return State.read(path).finished
    except (FileNotFoundError, ValueError):
        return False
    except OSError:
        return True  # What cannot be read now may be anything.
