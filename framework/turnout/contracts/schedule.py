"""A schedule is a function of the step alone, so it has no state to resume."""

from abc import abstractmethod

from turnout.contracts.options import Options


class Schedule(Options):
    """The contract of the `schedule` kind."""

    @abstractmethod
    def factor(self, step: int, steps: int) -> float:
        """The fraction of the peak learning rate at `step`, which runs from 1 to `steps`."""
