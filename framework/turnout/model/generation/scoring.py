"""The likelihood of many continuations, with each shared prefix computed once.

A benchmark's requests repeat themselves: the choices of a question share the question, and the questions of a task
share their examples. So the sequences are merged into a prefix tree, whose tokens go through the model in depth-first
order with no padding, each attending to its ancestors. Logits are computed only where a token is scored.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from turnout.contracts.batch import Mask
from turnout.contracts.callback import Pair, Report, Score
from turnout.model.generation.decoding import Network
from turnout.model.generation.kv_cache import DenseMask

_CHUNK_TOKENS = {"cpu": 384, "cuda": 2048}
"""Enough to keep matmuls at full speed. Attention within a chunk is dense, so a larger one wastes more on it."""

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class PrefixTree:
    """Token sequences as the nodes of a tree, in depth-first order."""

    tokens: Indices
    positions: Indices
    ends: Indices
    """Node `i` is in the subtree of node `j` if `j <= i < ends[j]`."""
    targets: Indices
    """(3, scored tokens), by node: the node whose logits score a token, that token's id, and the number of its pair."""

    @classmethod
    def of(cls, pairs: Sequence[Pair], *, shared: bool) -> "PrefixTree":
        """Unless prefixes are `shared`, each pair gets nodes of its own."""
        inputs = [[*context, *continuation][:-1] for context, continuation in pairs]
        tokens, positions, targets, closed = [], [], [], []
        path, previous, count = np.arange(0), np.arange(0), 0
        for number in sorted(range(len(pairs)), key=inputs.__getitem__):
            ids, continuation = np.array(inputs[number]), pairs[number][1]
            kept = common_prefix(previous, ids) if shared else 0
            closed.append((path[kept:], count))
            tokens.append(ids[kept:])
            positions.append(np.arange(kept, len(ids)))
            path = np.concatenate([path[:kept], np.arange(count, count := count + len(ids) - kept)])
            targets.append(np.stack([path[-len(continuation) :], continuation, np.full(len(continuation), number)]))
            previous = ids
        ends = np.full(count, count)
        for nodes, end in closed:
            ends[nodes] = end
        scored = np.concatenate(targets, axis=1)
        return cls(np.concatenate(tokens), np.concatenate(positions), ends, scored[:, scored[0].argsort(kind="stable")])


def common_prefix(first: Indices, second: Indices) -> int:
    """How many leading ids two sequences share."""
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


class _Ancestors:
    """The `Cache` of a walk through a tree: the keys and values of the earlier nodes that later ones will see."""

    def __init__(self, tree: PrefixTree, network: Network) -> None:
        self._device, self._dtype = network.head.device, network.head.dtype
        self._positions, self._ends = (torch.as_tensor(x, device=self._device) for x in (tree.positions, tree.ends))
        self._nodes = self._queries = self._kept = torch.arange(0, device=self._device)
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}
        self._masks: dict[int | None, Mask] = {}

    def move_to(self, start: int, stop: int) -> None:
        """The nodes from `start` to `stop` come next."""
        self._queries, self._masks = torch.arange(start, stop, device=self._device), {}
        self._nodes = torch.cat([self._nodes[self._kept], self._queries])
        self._kept = (self._ends[self._nodes] > stop).nonzero()[:, 0]

    def extend(self, layer: int, key: Tensor, value: Tensor, mask: Mask) -> tuple[Tensor, Tensor, Mask]:
        if earlier := self._layers.get(layer):
            key, value = torch.cat([earlier[0], key], dim=1), torch.cat([earlier[1], value], dim=1)
        whole = len(self._kept) == len(self._nodes)
        self._layers[layer] = (key, value) if whole else (key[:, self._kept], value[:, self._kept])
        if mask.window not in self._masks:
            self._masks[mask.window] = self._mask(mask.window)
        return key, value, self._masks[mask.window]

    def _mask(self, window: int | None) -> Mask:
        queries, keys = self._queries[:, None], self._nodes
        if self._positions[keys[-1]] == len(keys) - 1:  # With no branch among them, the usual kernels serve.
            return Mask(len(keys) - len(queries), window=window)
        seen = (keys <= queries) & (queries < self._ends[keys])
        if window is not None:
            seen &= self._positions[queries] - self._positions[keys] < window
        return DenseMask(bias=torch.where(seen, 0.0, -torch.inf).to(self._dtype))


@torch.inference_mode()
def score(network: Network, pairs: Sequence[Pair], report: Report, *, cached: bool) -> list[Score]:
    """Each pair needs a token on both sides. `cached` says that the blocks work with a key-value cache."""
    if not pairs:
        return []
    tree, device = PrefixTree.of(pairs, shared=cached), network.head.device
    nodes, ids, owners = tree.targets
    log_probabilities, misses = [], []
    for start, hidden in _walk(network, tree) if cached else _one_by_one(network, tree):
        first, last = nodes.searchsorted([start, start + len(hidden)])
        if first < last:
            rows, places = np.unique(nodes[first:last] - start, return_inverse=True)
            rows, places, wanted = (torch.as_tensor(x, device=device) for x in (rows, places, ids[first:last]))
            logits = network.logits(hidden[rows])
            chosen, (highest, best) = logits[places, wanted], logits.max(1)
            normalizers = logits.sub_(highest[:, None]).exp_().sum(1).log_() + highest
            log_probabilities.append(chosen - normalizers[places])
            misses.append(best[places] != wanted)
        report(len(pairs) * (start + len(hidden)) // len(tree.tokens))
    sums, missed = (np.bincount(owners, torch.cat(parts).cpu().numpy()) for parts in (log_probabilities, misses))
    return [Score(float(total), not count) for total, count in zip(sums, missed, strict=True)]


def _walk(network: Network, tree: PrefixTree) -> Iterator[tuple[int, Tensor]]:
    """The first node of each chunk, and the chunk's (nodes, d_model) hidden states."""
    device, cache = network.head.device, _Ancestors(tree, network)
    tokens, positions = (torch.as_tensor(x, device=device)[None] for x in (tree.tokens, tree.positions))
    for start in range(0, len(tree.tokens), size := _CHUNK_TOKENS[device.type]):
        cache.move_to(start, stop := min(start + size, len(tree.tokens)))
        yield start, network.hidden(tokens[:, start:stop], positions[:, start:stop], Mask(), cache)


def _one_by_one(network: Network, tree: PrefixTree) -> Iterator[tuple[int, Tensor]]:
    """As `_walk`, for a tree without branches, and right for any block."""
    size = _CHUNK_TOKENS[network.head.device.type]
    for root in np.flatnonzero(tree.positions == 0).tolist():
        hidden = network.hidden_of_all(tree.tokens[root : tree.ends[root]].tolist())
        yield from ((root + start, hidden[start : start + size]) for start in range(0, len(hidden), size))


def within_window(pair: Pair, window: int) -> Iterator[Pair]:
    """The pair as pieces whose scores add up to its own, each with as much of what comes before as fits."""
    context, continuation = pair
    ids = [*context, *continuation]
    for start in range(len(context), len(ids), window):
        stop = min(start + window, len(ids))
        yield ids[max(0, stop - window - 1) : start], ids[start:stop]
