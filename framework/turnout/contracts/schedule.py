"""A schedule is a function of the step alone, so it has no state to resume."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Self

from turnout.contracts.options import Options


class Schedule(Options):
    """The contract of the `schedule` kind."""

    @abstractmethod
    def factor(self, step: int, steps: int) -> float:
        """The fraction of the peak learning rate at `step`, which runs from 1 to `steps`."""

    def for_run(self, steps: int, saved: Mapping[str, Any]) -> Self:
        """These options with each `auto` decided. `saved` are those that a resumed run had, and otherwise empty."""
        return self

    def taking_over(self, step: int, factor: float) -> Self:
        """These options for a run that has come to `step`, and to this `factor`, on another schedule or length.

        That is the first launch of a branch, or a resume that names another schedule. `for_run` comes next.
        """
        return self
