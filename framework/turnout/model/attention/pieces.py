"""Pieces of attention that fused kernels can compute, and the tokens that each one takes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from turnout.base.transfer import to_device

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
    def of(
        cls, firsts: NDArray[np.int64], lengths: NDArray[np.int64], total: int, device: torch.device, step: int = 1
    ) -> Segments:
        """The segments that start at `firsts`, in a flattened batch of `total` tokens, and run in `step`, 1 or -1."""
        bounds = np.concatenate([[0], lengths.cumsum()])
        shifts = firsts - step * bounds[:-1]
        whole = step == 1 and bounds[-1] == total and not shifts.any()
        index = None if whole else torch.from_numpy(step * np.arange(bounds[-1]) + shifts.repeat(lengths))
        sent = to_device(torch.from_numpy(bounds).int(), device)
        return cls(lengths.tolist(), sent, None if index is None else to_device(index, device))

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
    """Some queries, and keys that they see. Each sees at least one, and only those of its own segment."""

    queries: TokenRange | Segments
    keys: TokenRange | Segments
    causal: bool
    """Whether only the last query sees every key, and each one before it a key fewer. Otherwise all see all."""
    window: int | None = None
    """Of a causal piece, for a back end that `slides`: the most keys that a query sees."""

    @property
    def segments(self) -> tuple[Segments, Segments] | None:
        """The queries and keys, if they need a variable-length kernel."""
        if isinstance(self.queries, Segments) and isinstance(self.keys, Segments):
            return self.queries, self.keys
        return None
