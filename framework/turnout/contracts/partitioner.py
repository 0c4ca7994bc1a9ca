"""A partitioner gives each data rank its sample ids. It never sees a context, tensor or pipeline rank."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from turnout.base.hardware import World
from turnout.contracts.options import Options

INITIAL_NODES = "initial_nodes"
"""The key under which a state keeps the node count of the run's first launch, if it needs that."""


@dataclass(frozen=True)
class Sampling:
    """What a run draws, whatever the hardware."""

    samples: int
    """In one epoch of one source. Each source of a mixture gets a partitioner of its own."""
    global_batch: int
    seed: int
    shuffle: bool


class Partitioner(ABC):
    """A global order of samples, and the dealing of each step's part of it to the data ranks."""

    @abstractmethod
    def order(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """The sample ids at these positions of the order, which runs from each epoch straight into the next."""

    @abstractmethod
    def deal(self, step: int, rank: int) -> NDArray[np.int64]:
        """The positions that a data rank reads at a step, counted from 1.

        The ranks get equal parts of the step's `global_batch` consecutive positions.
        """

    def ids(self, step: int, rank: int) -> NDArray[np.int64]:
        """The sample ids that a data rank reads at a step."""
        return self.order(self.deal(step, rank))

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs, as JSON values. It must not depend on the step, as loading runs ahead."""
        return {}


class PartitionerBuilder(Options):
    """The contract of the `partitioner` kind."""

    @abstractmethod
    def build(self, sampling: Sampling, ranks: World, state: dict[str, Any]) -> Partitioner:
        """A partitioner for these data ranks. Raises `UserError`, with sizes that work, if it cannot serve them.

        `state` is empty in a new run. In a resumed one it is the saved state, maybe another partitioner's.
        """
