"""Continuing many prompts at once. Each weight is then read once for a token of every sequence."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from turnout.contracts.batch import Mask
from turnout.model.generation.decoding import Network
from turnout.model.generation.kv_cache import OneQuery
from turnout.model.generation.scoring import common_prefix

_ROWS = {"cpu": 32, "cuda": 128}
_CACHE_BYTES = {"cpu": 2**30, "cuda": 2**33}


class _Rows:
    """The keys and values of several sequences, a row each. It is the `Cache` of the passes that it runs."""

    def __init__(self, network: Network, count: int, capacity: int) -> None:
        self._network, self._count, self._capacity = network, count, capacity
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}
        self._prompt, self._row = np.arange(0), 0
        """The latest prompt, and the row that has it."""
        self._positions = torch.empty(0)
        self._masks: dict[int | None, OneQuery] = {}
        self._visible = 0

    def begin(self, row: int, prompt: Sequence[int]) -> Tensor:
        """Give a row a new sequence, and return its (1, vocab_size) logits. What the last prompt shares is copied."""
        network, ids = self._network, np.array(prompt)
        known = common_prefix(self._prompt, ids[:-1])
        self._copy(self._row, row, known)
        self._prompt, self._row, self._visible = ids, row, len(ids)
        tokens, positions = network.indices(prompt[known:]), network.indices(range(known, len(ids)))
        return network.logits(network.hidden(tokens, positions, Mask(known), self)[-1:])

    def advance(self, tokens: Sequence[int], positions: Sequence[int]) -> Tensor:
        """Add a token to each of the first rows, and return their (rows, vocab_size) logits."""
        network = self._network
        self._positions, self._visible, self._masks = network.indices(positions).view(-1, 1), max(positions) + 1, {}
        return network.logits(network.hidden(network.indices(tokens).view(-1, 1), self._positions, OneQuery(), self))

    def move(self, source: int, target: int) -> None:
        """Put a row's sequence in the place of one that has ended. No prompt may begin after this."""
        self._copy(source, target, self._capacity)

    def extend(self, layer: int, key: Tensor, value: Tensor, mask: Mask) -> tuple[Tensor, Tensor, Mask]:
        if layer not in self._layers:
            self._layers[layer] = self._room_for(key), self._room_for(value)
        keys, values = (stored[:, : self._visible] for stored in self._layers[layer])
        if not isinstance(mask, OneQuery):
            keys[self._row, mask.offset :], values[self._row, mask.offset :] = key[0], value[0]
            return keys[self._row, None], values[self._row, None], mask
        places = torch.arange(len(key), device=key.device)[:, None], self._positions
        keys[places], values[places] = key, value
        if mask.window not in self._masks:
            back = self._positions - torch.arange(self._visible, device=key.device)
            seen = (back >= 0) & (back < (mask.window or self._visible))
            self._masks[mask.window] = OneQuery(bias=torch.where(seen, 0.0, -torch.inf).to(key.dtype)[:, None, None])
        return keys[: len(key)], values[: len(key)], self._masks[mask.window]

    def _room_for(self, x: Tensor) -> Tensor:
        """(rows, capacity, heads, head_dim), in which each head's tokens lie together."""
        return x.new_zeros(self._count, x.shape[2], self._capacity, x.shape[3]).transpose(1, 2)

    def _copy(self, source: int, target: int, length: int) -> None:
        for pair in self._layers.values() if source != target else ():
            for stored in pair:
                stored[target, :length] = stored[source, :length]


def continue_all(
    network: Network,
    prompts: Sequence[Sequence[int]],
    max_tokens: int,
    pick: Callable[[Tensor], list[int]],
    ended: Callable[[list[int]], bool],
) -> Iterator[tuple[int, list[int]]]:
    """Each prompt's number and the ids that follow it, as they end. A row whose sequence has ended takes the next.

    `pick` chooses an id for each row of logits. The blocks must work with a key-value cache.
    """
    if not prompts:
        return
    shape, device = network.gpt.shape, network.head.device.type
    capacity = max(map(len, prompts)) + max_tokens
    row_bytes = 2 * shape.n_layers * shape.n_kv_heads * shape.head_dim * network.head.itemsize * capacity
    count = min(len(prompts), _ROWS[device], max(1, _CACHE_BYTES[device] // row_bytes))
    rows = _Rows(network, count, capacity)
    # In order, so that each prompt shares the most with the one before it.
    waiting = sorted(range(len(prompts)), key=lambda number: list(prompts[number]), reverse=True)

    def begin(row: int) -> tuple[int, list[int]]:
        return (number := waiting.pop()), pick(rows.begin(row, prompts[number]))

    live = [begin(row) for row in range(count)]
    while live:
        done = [row for row, (_, ids) in enumerate(live) if len(ids) == max_tokens or ended(ids)]
        for row in reversed(done):
            yield live[row]
            if waiting:
                live[row] = begin(row)
            else:
                rows.move(len(live) - 1, row)
                live[row] = live[-1]
                live.pop()
        if not done:
            positions = [len(prompts[number]) + len(ids) - 1 for number, ids in live]
            tokens = pick(rows.advance([ids[-1] for _, ids in live], positions))
            for (_, ids), token in zip(live, tokens, strict=True):
                ids.append(token)
