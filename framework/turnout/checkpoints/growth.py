"""More rows for a trained model whose tokenizer has more ids than it has."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from turnout.checkpoints.pretrained import Pretrained
from turnout.contracts.weight import Weight

_VOCABULARY_PARAMETERS = ("tokens.weight", "output.weight")
_PIECE_ELEMENTS = 2**22


def with_rows(model: Pretrained, vocab_size: int) -> Pretrained:
    """The model with this many rows in its embedding and its head. Each new row is the mean of the old ones.

    A new token's logit is then the mean of the others, so the model's predictions hardly move.
    """
    old = rows, width = model.shape.vocab_size, model.shape.d_model

    @cache
    def mean(name: str) -> Tensor:
        """(width,), summed in the same pieces on every mesh."""
        total, step = torch.zeros(width, dtype=torch.float64), max(1, _PIECE_ELEMENTS // width)
        for first in range(0, rows, step):
            piece = torch.empty(min(step, rows - first), width)
            model.load([Weight(name, old, piece, (first, 0))])
            total += piece.sum(0, dtype=torch.float64)
        return (total / rows).float()

    @torch.no_grad()
    def load(shards: Sequence[Weight]) -> None:
        model.load([shard for shard in shards if shard.name not in _VOCABULARY_PARAMETERS])
        for shard in (shard for shard in shards if shard.name in _VOCABULARY_PARAMETERS):
            (row, column), (height, length) = shard.offset, shard.values.shape
            if kept := max(0, min(height, rows - row)):
                model.load([Weight(shard.name, old, shard.values[:kept], shard.offset)])
            if kept < height:
                shard.values[kept:].copy_(mean(shard.name)[column : column + length])

    return replace(model, shape=replace(model.shape, vocab_size=vocab_size), load=load)
