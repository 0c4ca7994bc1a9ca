"""The global order of samples, computed for any positions without storing anything.

Changing what this module computes changes the data of every run that is resumed.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from turnout.api import fold, named_key

Indices = NDArray[np.int64]

MAX_BLOCK = 1024
"""Samples that are neighbours on disk and stay in one window. Small data has smaller blocks, down to one sample."""
BLOCKS_PER_WINDOW = 256
_ROUNDS = 8


@dataclass(frozen=True)
class Order:
    """Epochs without end, each with every sample once. A seed of None leaves them unshuffled."""

    samples: int
    canonical_nodes: int
    seed: int | None

    def __call__(self, positions: Indices) -> Indices:
        epoch, position = np.divmod(positions, self.samples)
        node, index = self._take_turns(position)
        first = self._first_of(node)
        if self.seed is None:
            return first + index
        key = fold(fold(named_key(self.seed, "shuffle"), epoch >> 32), epoch)
        index = _shuffle_windows(index, self._first_of(node + 1) - first, fold(fold(key, 0), node))
        return self._shuffle_blocks(first + index, fold(key, 1))

    def _first_of(self, node: Indices) -> Indices:
        """`node * samples // canonical_nodes`, without a product that could overflow."""
        rows, spare = divmod(self.samples, self.canonical_nodes)
        return node * rows + node * spare // self.canonical_nodes

    def _take_turns(self, position: Indices) -> tuple[Indices, Indices]:
        """The canonical node whose turn it is at each position of an epoch, and how many it has given before."""
        rows, spare = divmod(self.samples, self.canonical_nodes)
        index, turn = np.divmod(position, self.canonical_nodes)
        # In the last, short round, only the nodes that own one sample more than the rest have a turn.
        larger = ((turn + 1) * self.canonical_nodes - 1) // max(spare, 1)
        return np.where(index < rows, turn, larger), index

    def _shuffle_blocks(self, slot: Indices, key: Indices) -> Indices:
        """Move whole blocks, which gives each canonical node other blocks in each epoch."""
        size = min(max(self.samples // (self.canonical_nodes * 4 * BLOCKS_PER_WINDOW), 1), MAX_BLOCK)
        blocks = self.samples // size
        block, inside = np.divmod(slot, size)
        whole = block < blocks
        block[whole] = permute(block[whole], np.full_like(block[whole], blocks), key[whole])
        # A rotation moves the blocks' edges, and the short block at the end, from one epoch to the next.
        rotation = (fold(key, _ROUNDS) << 30 | fold(key, _ROUNDS + 1) >> 2) % self.samples
        ids: Indices = (block * size + inside + rotation) % self.samples
        return ids


def _shuffle_windows(index: Indices, count: Indices, key: Indices) -> Indices:
    """Shuffle a canonical node's `count` samples within windows that are as near to equal as they can be."""
    windows = -(-count // (MAX_BLOCK * BLOCKS_PER_WINDOW))
    size = -(-count // windows)
    window, inside = np.divmod(index, size)
    first: Indices = window * size
    return first + permute(inside, np.minimum(size, count - first), fold(key, window))


def permute(index: Indices, count: Indices, key: Indices) -> Indices:
    """Where the permutation of `range(count)` that `key` selects puts `index`, elementwise.

    It is a Feistel network on a nearly square grid of at least `count` cells. An index that lands on one of the few
    spare cells goes through again, which keeps the map one-to-one.
    """
    width = np.ceil(np.sqrt(count)).astype(np.int64)
    height = -(-count // width)
    keys = fold(key, np.arange(_ROUNDS)[:, None])
    row, column = np.divmod(index, width)
    for row_key, column_key in zip(keys[::2], keys[1::2], strict=True):
        row = (row + fold(row_key, column)) % height
        column = (column + fold(column_key, row)) % width
    moved: Indices = row * width + column
    if (spare := moved >= count).any():
        moved[spare] = permute(moved[spare], count[spare], key[spare])
    return moved
