"""`orig` and `reserved`: one order of samples, and two rules for dealing a step to the data ranks."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from turnout.api import INITIAL_NODES, Partitioner, PartitionerBuilder, Sampling, UserError, World, divisors
from turnout_plugins.partitioners.order import Indices, Order

_CANONICAL_NODES = "num_canonical_nodes"


@dataclass(frozen=True)
class _Dealt(Partitioner):
    samples: Order
    hands: Indices
    """(data ranks, samples for each): the places within a step that each rank reads."""
    initial_nodes: int

    def order(self, positions: Indices) -> Indices:
        return self.samples(positions)

    def deal(self, step: int, rank: int) -> Indices:
        hand: Indices = self.hands[rank]
        return (step - 1) * self.hands.size + hand

    def state_dict(self) -> dict[str, Any]:
        return {INITIAL_NODES: self.initial_nodes, _CANONICAL_NODES: self.samples.canonical_nodes}


class _Canonical(PartitionerBuilder):
    num_canonical_nodes: Annotated[int, Field(gt=0, le=2**20)] = 1
    """The parts that the data is read in. It decides the order, so it stays the same for the whole run."""

    @abstractmethod
    def _serves(self, nodes: int) -> bool:
        """Whether this many nodes will do, given that their ranks divide the global batch."""

    def _nests(self, nodes: int) -> bool:
        return nodes % self.num_canonical_nodes == 0 or self.num_canonical_nodes % nodes == 0

    def build(self, sampling: Sampling, ranks: World, state: dict[str, Any]) -> Partitioner:
        self._check(sampling.global_batch, ranks, state)
        initial_nodes = state.get(INITIAL_NODES, ranks.nodes)
        places = np.arange(sampling.global_batch)
        for nodes in (ranks.nodes, initial_nodes):
            if self._nests(nodes) and len(places) % (nodes * ranks.ranks_per_node) == 0:
                # To the nodes in turn, and on each node to its ranks in turn; then listed rank by rank.
                places = places.reshape(-1, ranks.ranks_per_node, nodes).transpose().ravel()
                break
        order = Order(sampling.samples, self.num_canonical_nodes, sampling.seed if sampling.shuffle else None)
        return _Dealt(order, places.reshape(ranks.size, -1), initial_nodes)

    def _check(self, global_batch: int, ranks: World, state: dict[str, Any]) -> None:
        canonical = self.num_canonical_nodes
        if (saved := state.get(_CANONICAL_NODES, canonical)) != canonical:
            raise UserError(
                f"partitioner.num_canonical_nodes: this run has {saved}, and {canonical} would change its order of "
                f"samples. Set it back to {saved}, or start a new run in another run_dir."
            )
        if global_batch % ranks.size:
            below = global_batch // ranks.size * ranks.size
            batches = " or ".join(str(size) for size in (below, below + ranks.size) if size)
            raise UserError(
                f"train.global_batch: {global_batch} samples do not divide among {ranks.size} data ranks "
                f"({ranks.nodes} node(s) of {ranks.ranks_per_node}). {self._sizes_that_work(global_batch, ranks)} "
                f"A new run could have a global batch of {batches}."
            )
        if not self._serves(ranks.nodes):
            raise UserError(
                f"partitioner: `orig` needs the {canonical} canonical nodes and the {ranks.nodes} nodes to divide one "
                f"another. {self._sizes_that_work(global_batch, ranks)} With partitioner=reserved, {ranks.nodes} "
                "nodes work too, and read the same samples."
            )

    def _sizes_that_work(self, global_batch: int, ranks: World) -> str:
        sizes = divisors(global_batch)
        counts = [size // ranks.ranks_per_node for size in sizes if size % ranks.ranks_per_node == 0]
        if ranks.nodes > 1 and counts:
            return f"Node counts that work: {', '.join(str(nodes) for nodes in counts if self._serves(nodes))}."
        return f"Numbers of data ranks that work: {', '.join(map(str, sizes))}."


class Orig(_Canonical):
    """Deals each step to the nodes in turn. The node count and the canonical one must divide one another."""

    def _serves(self, nodes: int) -> bool:
        return self._nests(nodes)


class Reserved(_Canonical):
    """`orig` where that works. Elsewhere it deals as for the run's first nodes, and cuts that over today's ranks."""

    def _serves(self, nodes: int) -> bool:
        return True
