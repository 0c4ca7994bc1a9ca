"""The arithmetic of the five axes. It needs no processes, so it serves for any cluster."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from turnout.api import ModelShape, Split, World, divisors


class Axes(NamedTuple):
    """The sizes of the atomic axes, outermost first: the chattiest one joins neighbouring ranks."""

    pp: int
    dp_replicate: int
    dp_shard: int
    cp: int
    tp: int

    def data_ranks(self, world: World) -> World:
        """The data ranks as a grid whose nodes are the smallest groups of hosts that share no sample."""
        count, sharing = self.dp_replicate * self.dp_shard, self.cp * self.tp
        # Where a host holds the end of one stage and the start of the next, no cut between hosts is clean.
        aligned = count * sharing % world.ranks_per_node == 0
        per_node = math.lcm(sharing, world.ranks_per_node) // sharing if aligned else count
        return World(count // per_node, per_node, world.rank // sharing % count)

    def overrides(self, asked: "Axes") -> str:
        """The command-line overrides that lead here from `asked`."""
        changes = zip(self._fields, self, asked, strict=True)
        return " ".join(f"mesh.{axis}={size}" for axis, size, before in changes if size != before)


def obstacle(axes: Axes, ranks: int, shape: ModelShape, split: Split | None, stages_per_rank: int) -> str | None:
    """Why these axes cannot hold this model on this many ranks, if they cannot."""
    if (needed := math.prod(axes)) != ranks:
        factors = " x ".join(f"{axis} {size}" for axis, size in axes._asdict().items() if size > 1) or "this mesh"
        return f"{factors} takes {needed} rank(s), and the run has {ranks} (--nproc sets the ranks on a node)"
    if axes.tp > 1:
        if split is None:
            return "tp needs a block that states how it divides, and this block's builder has no `split` method"
        for key, count in split.units.items():
            if count % axes.tp:
                return f"tp {axes.tp} does not divide {key}, which is {count}"
        if axes.tp > shape.vocab_size:
            return f"tp {axes.tp} is more than the {shape.vocab_size} ids of the vocabulary"
    if axes.pp > 1 and (stages := axes.pp * stages_per_rank) > shape.n_layers:
        return f"pp {axes.pp} makes {stages} stages, each of which needs a layer, and the model has {shape.n_layers}"
    return None


def nearest_first(asked: Axes, ranks: int) -> list[Axes]:
    """All ways to lay out this many ranks. Near ones change few axes, by small factors, and `dp_shard` first."""

    def distance(axes: Axes) -> tuple[int, float]:
        chosen = list(zip(axes._replace(dp_shard=asked.dp_shard), asked, strict=True))
        return sum(size != before for size, before in chosen), sum(abs(math.log(a / b)) for a, b in chosen)

    return sorted(_layouts(ranks), key=distance)


def _layouts(ranks: int) -> Iterator[Axes]:
    for pp in divisors(ranks):
        for cp in divisors(ranks // pp):
            for tp in divisors(ranks // (pp * cp)):
                data = ranks // (pp * cp * tp)
                yield from (Axes(pp, replicas, data // replicas, cp, tp) for replicas in divisors(data))
