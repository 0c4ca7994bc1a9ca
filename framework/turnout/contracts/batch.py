"""What a model is given: a batch, and the context in which each block sees it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

IGNORE = -100
"""The label of a token that has no loss."""


@dataclass(frozen=True)
class Batch:
    """Samples with their labels already shifted. Every tensor is int64, contiguous, and a row per sample."""

    tokens: Tensor
    """(batch, length)"""
    labels: Tensor
    """(batch, length): the next token, or `IGNORE`."""
    positions: Tensor
    """(batch, length): each token's index in its whole sample, or in its conversation where a sample packs several."""
    starts: Tensor | None = None
    """(batch, length): the index at which each token's document starts, if attention stops there."""
    keys: Tensor | None = None
    """(batch,): each sample's dropout key. Without keys there is no dropout."""

    @classmethod
    def from_windows(
        cls,
        windows: Tensor,
        starts: Tensor | None = None,
        keys: Tensor | None = None,
        positions: Tensor | None = None,
        labeled: Tensor | None = None,
    ) -> Batch:
        """A batch from (batch, length + 1) consecutive tokens. A short row is padded with `IGNORE`.

        `labeled` is (batch, length), and 0 where the next token has no loss.
        """
        tokens, labels = windows[:, :-1].clamp(min=0).contiguous(), windows[:, 1:].contiguous()
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device).repeat(len(tokens), 1)
        return cls(
            tokens, labels if labeled is None else labels.masked_fill(labeled == 0, IGNORE), positions, starts, keys
        )

    def __len__(self) -> int:
        return len(self.tokens)

    def map(self, function: Callable[[Tensor], Tensor]) -> Batch:
        """The batch with `function` applied to each of its tensors."""
        return Batch(**{name: function(value) for name, value in vars(self).items() if value is not None})

    def split(self, most: int) -> list[Batch]:
        """The fewest micro-batches of at most `most` samples, as even as they can be."""
        count = -(-len(self) // most)
        parts = {name: value.tensor_split(count) for name, value in vars(self).items() if value is not None}
        return [Batch(**{name: part[index] for name, part in parts.items()}) for index in range(count)]


@dataclass(frozen=True)
class Mask:
    """Which keys each query sees: query `i` of row `b` sees key `j` if `starts[b, i] <= j <= offset + i`.

    With a `window`, also `offset + i - window < j`. The bounds may lie outside the keys at hand, and a query may see
    none. This one description covers causality, documents, sliding windows, a piece of a sequence under context
    parallelism, and cached generation.
    """

    offset: int = 0
    starts: Tensor | None = None
    """(batch, queries) int64, never falling along a row. None means that every query sees from key 0."""
    window: int | None = None

    def without_window(self, query: Tensor) -> Mask:
        """The same mask for these (batch, queries, ...) queries, with any window written into `starts`."""
        if self.window is None:
            return self
        first = self.offset + 1 - self.window
        edge = torch.arange(first, first + query.shape[1], device=query.device).repeat(len(query), 1)
        return Mask(self.offset, edge if self.starts is None else torch.maximum(self.starts, edge))

    def dense(self, queries: int, keys: int, device: torch.device) -> Tensor:
        """The mask written out, as (batch or 1, queries, keys) booleans."""
        index = torch.arange(keys, device=device)
        last = torch.arange(self.offset, self.offset + queries, device=device)[None, :, None]
        seen = index <= last if self.window is None else (index <= last) & (index > last - self.window)
        return seen if self.starts is None else seen & (index >= self.starts[..., None])


class Cache(Protocol):
    """The keys and values of the tokens that generation has already seen."""

    def extend(self, layer: int, key: Tensor, value: Tensor, mask: Mask) -> tuple[Tensor, Tensor, Mask]:
        """Append (batch, new, heads, head_dim) keys and values, and return those to attend to, with their mask."""


@dataclass(frozen=True)
class Context:
    """All that varies from batch to batch. Blocks read it here and never keep it as module state."""

    positions: Tensor
    """(batch, length): the position of each token that attention sees, for rotary angles."""
    stream_positions: Tensor
    """(batch, rows): the position of each row of the residual stream, for dropout.

    These are `positions`, or this rank's part of them where tensor parallelism divides the residual stream.
    """
    mask: Mask
    dtype: torch.dtype
    """The dtype of matmuls. Autocast is set to it, so plain PyTorch code need not look."""
    keys: Tensor | None = None
    """(batch,): dropout keys, or None for no dropout."""
    cache: Cache | None = None
    tokens: Tensor | None = None
    """(batch, length): the id of each token that attention sees."""
    step: Tensor | None = None
    """0-dim int64: the step that is being trained, counted from 1. Outside training, the last one that was."""
    embedding: Tensor | None = None
    """(batch, rows, d_model): the residual stream before the first block, if the builder sets `reads_embedding`."""
    labeled: Tensor | None = None
    """(batch, length): whether each token has a loss, which padding never has. None in generation."""
    first_row: int = 0
    """Where this rank's rows of the residual stream start among the tokens."""
    sum_features: Callable[[Tensor], Tensor] | None = None
    """Where a branch has a part of the features: from a tensor to its differentiable sum over all parts."""
    sum_tokens: Callable[[Tensor], Tensor] | None = None
    """Where attention sees a part of each sample: from a tensor to its differentiable sum over all parts."""

    def sum_over_sample(self, share: Tensor) -> Tensor:
        """From (batch, ...) sums over the `length` tokens at hand to those over each whole sample.

        Only a term may depend on the result, since it includes later tokens.
        """
        return share if self.sum_tokens is None else self.sum_tokens(share)

    def own_rows(self, x: Tensor) -> Tensor:
        """The part of a (batch, length, ...) tensor, such as `tokens`, that goes with the residual stream's rows."""
        rows = self.stream_positions.shape[1]
        return x if x.shape[1] == rows else x[:, self.first_row : self.first_row + rows]
