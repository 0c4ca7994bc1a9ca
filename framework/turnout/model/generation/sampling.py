"""Choosing a token from logits."""

__lazy_modules__ = ["torch"]

import math
import random
from dataclasses import dataclass

import torch
from torch import Tensor

from turnout.base.errors import RunError, UserError

MAX_TOKENS, MAX_ANSWER_TOKENS = 200, 1024
"""The default lengths of a continuation and, at most, of an answer in a chat."""


@dataclass(frozen=True)
class Sampler:
    """Temperature, then top-k, then top-p, in the order in which Transformers applies them."""

    temperature: float = 1.0
    """0 takes the likeliest token."""
    top_k: int | None = None
    """Keep this many of the likeliest tokens."""
    top_p: float = 1.0
    """Keep the fewest likeliest tokens that have this much of the probability."""

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"The temperature is {self.temperature}. Give 0, for the likeliest token, or more.")
        if self.top_k is not None and self.top_k < 1:
            raise UserError(f"top-k is {self.top_k}. Give 1 or more, or leave it out to keep every token.")
        if not 0 < self.top_p <= 1:
            raise UserError(f"top-p is {self.top_p}. Give more than 0 and at most 1.")

    def pick(self, logits: Tensor, chance: random.Random) -> int:
        """An id, from (vocabulary,) logits. One that is -inf is never picked.

        The random number is drawn on the host, so that a seed means the same on every device.
        """
        highest, best = logits.max(0)
        if not math.isfinite(highest):
            raise RunError("The model's logits are not finite. If it runs in fp16, set precision.dtype=fp32.")
        if not self.temperature:
            return int(best)
        ids = None
        if self.top_k is not None and self.top_k < len(logits):
            logits, ids = logits.topk(self.top_k)
        odds = ((logits.double() - highest) / self.temperature).exp_()
        if self.top_p < 1:
            odds, kept = _nucleus(odds, self.top_p)
            ids = kept if ids is None else ids[kept]
        totals = odds.cumsum(0)
        # The draw lies in (0, 1], and the first total to reach it is one that rose: that token's odds are not 0.
        index = torch.searchsorted(totals, totals[-1] * (1 - chance.random()))
        return int(index if ids is None else ids[index])

    def pick_each(self, logits: Tensor, chance: random.Random) -> list[int]:
        """An id for each row of (rows, vocabulary) logits."""
        if not self.temperature:
            highest, best = logits.max(1)
            if highest.isfinite().all():
                return best.tolist()
        return [self.pick(row, chance) for row in logits]


def _nucleus(odds: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """The fewest largest odds that make up `share` of the sum, and their indices."""
    total = odds.sum()
    # All those below this bound add up to less than what is left out, so they need not be sorted.
    candidates = (odds >= total * (1 - share) / (2 * len(odds))).nonzero()[:, 0]
    falling, order = odds[candidates].sort(descending=True, stable=True)
    count = int(torch.searchsorted(falling.cumsum(0), total * share)) + 1
    return falling[:count], candidates[order[:count]]
