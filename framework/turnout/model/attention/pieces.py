"""Cutting a mask into pieces that fused attention kernels can compute, with nothing written out densely."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from turnout.base import internals
from turnout.contracts.batch import Mask

_WARP = 32


@dataclass(frozen=True, eq=False)
class TokenRange:
    """The same stretch of every row."""

    start: int
    stop: int

    def take(self, x: Tensor) -> Tensor:
        """These tokens of a (batch, length, ...) tensor."""
        return x[:, self.start : self.stop]

    def spread(self, part: Tensor, batch: int, length: int) -> Tensor:
        """The reverse of `take`, with zeros for all other tokens."""
        if part.shape[1] == length:
            return part
        whole = part.new_zeros(batch, length, *part.shape[2:])
        self.take(whole).copy_(part)
        return whole

    def pad(self, lse: Tensor) -> Tensor:
        """A (batch, heads, tokens) logsumexp as CUTLASS kernels keep it: filled up to whole warps of tokens."""
        return F.pad(lse, (0, -lse.shape[2] % _WARP), value=torch.inf)

    def unpad(self, padded: Tensor) -> Tensor:
        """The reverse of `pad`."""
        return padded[..., : self.stop - self.start]


@dataclass(frozen=True, eq=False)
class Segments:
    """Stretches of any rows, laid end to end in one row, as variable-length kernels take them."""

    lengths: list[int]
    bounds: Tensor
    """(segments + 1,) int32: where each starts in that row, and where the last one ends."""
    index: Tensor | None
    """Each token's place in the flattened batch. None if they are the whole batch, in order."""

    @classmethod
    def of(cls, firsts: NDArray[np.int64], lengths: NDArray[np.int64], total: int, device: torch.device) -> Segments:
        """The segments that start at `firsts`, in a flattened batch of `total` tokens."""
        bounds = np.concatenate([[0], lengths.cumsum()])
        shifts = firsts - bounds[:-1]
        whole = bounds[-1] == total and not shifts.any()
        index = None if whole else torch.as_tensor(np.arange(bounds[-1]) + shifts.repeat(lengths), device=device)
        return cls(lengths.tolist(), torch.as_tensor(bounds, dtype=torch.int32, device=device), index)

    @cached_property
    def longest(self) -> int:
        return max(self.lengths)

    def take(self, x: Tensor) -> Tensor:
        """These tokens of a (batch, length, ...) tensor, as (1, tokens, ...)."""
        tokens = x.flatten(0, 1)
        return (tokens if self.index is None else tokens.index_select(0, self.index))[None]

    def spread(self, part: Tensor, batch: int, length: int) -> Tensor:
        """The reverse of `take`, with zeros for all other tokens, and the sum where segments overlap."""
        tokens = part[0]
        if self.index is not None:
            tokens = tokens.new_zeros(batch * length, *tokens.shape[1:]).index_add_(0, self.index, tokens)
        return tokens.view(batch, length, *tokens.shape[1:])

    def pad(self, lse: Tensor) -> Tensor:
        """A (1, heads, tokens) logsumexp as CUTLASS kernels keep it: a row of whole warps for each segment."""
        width = self.longest + -self.longest % _WARP
        padded = lse.new_full((len(self.lengths), lse.shape[1], width), torch.inf)
        segment, place = self._places
        padded[segment, :, place] = lse[0].T
        return padded

    def unpad(self, padded: Tensor) -> Tensor:
        """The reverse of `pad`."""
        segment, place = self._places
        return padded[segment, :, place].T[None]

    @cached_property
    def _places(self) -> tuple[Tensor, Tensor]:
        tokens = torch.arange(sum(self.lengths), device=self.bounds.device)
        segment = torch.bucketize(tokens, self.bounds[1:], right=True)
        return segment, tokens - self.bounds[segment]


@dataclass(frozen=True, eq=False)
class Piece:
    """Some queries, and all the keys that they see. Each sees at least one, and only those of its own segment."""

    queries: TokenRange | Segments
    keys: TokenRange | Segments
    causal: bool
    """Whether only the last query sees every key, and each one before it a key fewer. Otherwise all see all."""

    @property
    def segments(self) -> tuple[Segments, Segments] | None:
        """The queries and keys, if they need a variable-length kernel."""
        if isinstance(self.queries, Segments) and isinstance(self.keys, Segments):
            return self.queries, self.keys
        return None


_known: WeakKeyDictionary[torch.UntypedStorage, dict[tuple[object, ...], list[Piece]]] = WeakKeyDictionary()
"""Reading document starts makes the host wait for a GPU. This way it waits once a batch, not once a layer."""


def cut(mask: Mask, queries: int, keys: int) -> list[Piece]:
    """At most two pieces. No query is in both, and one that is in neither sees no key."""
    first = min(max(-mask.offset, 0), queries)
    edge = min(max(keys - mask.offset, first), queries)
    # Up to the edge each query sees one more key than the last. Beyond it the keys have run out.
    pieces = [
        Piece(TokenRange(start, stop), TokenRange(0, min(mask.offset + stop, keys)), causal and stop - start > 1)
        for start, stop, causal in ((first, edge, True), (edge, queries, False))
        if keys and start < stop
    ]
    if (starts := mask.starts) is None:
        return pieces
    version = None if starts.is_inference() else internals.tensor_version(starts)
    key = (starts.storage_offset(), starts.shape, starts.stride(), version, mask.offset, keys)
    known = _known.setdefault(starts.untyped_storage(), {})
    if key not in known:
        on_host = starts.cpu().numpy().clip(min=0)
        divided = (_by_document(piece, on_host, mask.offset, keys, starts.device) for piece in pieces)
        known[key] = [piece for piece in divided if piece]
    return known[key]


def _by_document(piece: Piece, starts: NDArray[np.int64], offset: int, keys: int, device: torch.device) -> Piece | None:
    """A piece of token ranges, with a segment for each run of queries that see from the same key."""
    assert isinstance(piece.queries, TokenRange)
    batch, queries = starts.shape
    query = np.arange(queries)
    stops = np.minimum(offset + query + 1, keys)
    rows, columns = np.nonzero((starts < stops) & (piece.queries.start <= query) & (query < piece.queries.stop))
    if not len(rows):
        return None
    first_keys, heads, counts = np.unique(rows * keys + starts[rows, columns], return_index=True, return_counts=True)
    rows, columns = rows[heads], columns[heads]
    return Piece(
        Segments.of(rows * queries + columns, counts, batch * queries, device),
        Segments.of(first_keys, stops[columns + counts - 1] - starts[rows, columns], batch * keys, device),
        piece.causal,
    )
