"""Choosing how remote samples are fetched, from a look at the order in which they will be read."""

import numpy as np
from numpy.typing import NDArray

from turnout.base.hardware import World
from turnout.contracts.partitioner import Partitioner
from turnout.data.corpus import Data
from turnout.data.pieces import LARGE_PIECE, SMALL_PIECE

_SAMPLES_FORESEEN = 2**14
_FEW_PIECES = 256
"""Fetching this many costs less than a request for each of their samples would, even if most of them go unread."""
_LEAST_USE = 0.7
"""Of the bytes that a node fetches, the share that it must go on to read."""


def piece_size(data: Data, partitioner: Partitioner, ranks: World, steps: range) -> int:
    """In bytes, or 0 if each sample is best fetched alone. Large pieces are for a node that will read and keep all."""
    reads_all = len(steps) * data.recipe.settings.train.global_batch >= _LEAST_USE * data.samples
    if ranks.nodes == 1 and reads_all and 4 * data.tokens <= data.pieces.limit:
        return LARGE_PIECE
    return SMALL_PIECE if _small_pieces_pay(data, partitioner, ranks, steps) else 0


def _small_pieces_pay(data: Data, partitioner: Partitioner, ranks: World, steps: range) -> bool:
    """Whether the pieces that this node reads from at one time fit its cache, and would be read for the most part.

    They are not if the run is short, or if other nodes take their samples from the same pieces.
    """
    rows, per_piece = len(partitioner.deal(1, 0)), max(1, SMALL_PIECE // (2 * data.seq_len))

    all_pieces = data.samples // per_piece + 1
    room = data.pieces.limit // (2 * SMALL_PIECE)  # A piece holds half as many samples if the ids have 32 bits.
    if all_pieces <= min(_FEW_PIECES, room) and len(steps) * rows > all_pieces:
        return True

    def pieces_of(rank: int) -> NDArray[np.int64]:
        positions = np.concatenate([partitioner.deal(step, rank) for step in steps[: _SAMPLES_FORESEEN // rows + 1]])
        return partitioner.order(positions) // per_piece

    first = ranks.rank - ranks.rank % ranks.ranks_per_node
    order, to_read = pieces_of(first), len(steps) * rows * ranks.ranks_per_node
    own, uses = np.unique(order, return_counts=True)
    # Chao's estimate of how many more there are in the pool that these were drawn from.
    unseen = int((uses == 1).sum()) ** 2 // (2 * int((uses == 2).sum()) + 2)
    shared = ranks.nodes > 1 and np.isin(own, pieces_of((first + ranks.ranks_per_node) % ranks.size)).mean() > 0.5
    if shared:  # Only the next epoch could use the rest of each piece.
        return all_pieces <= room and to_read >= data.samples
    offered = min((len(own) + unseen) * per_piece, data.samples)
    return _most_in_use(order) + unseen <= room and to_read >= _LEAST_USE * offered


def _most_in_use(order: NDArray[np.int64]) -> int:
    """The most pieces that are between their first read and their last at once."""
    change = np.zeros(len(order) + 1, np.int64)
    change[np.unique(order, return_index=True)[1]] += 1
    change[len(order) - np.unique(order[::-1], return_index=True)[1]] -= 1
    return int(change.cumsum().max())
