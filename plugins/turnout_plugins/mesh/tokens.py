"""Cutting and padding batches. Padding repeats real inputs without their labels, so it adds nothing to any sum.

The work is done on the host, which can then read the results, such as document starts, without waiting for a GPU.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from turnout.api import IGNORE, Batch, on_host, to_device


def own_tokens(batch: Batch, cp: int, cp_rank: int, tp: int) -> Batch:
    """A context-parallel rank's tokens of each sample, in a number that `tp` divides.

    A sample is cut into `2 * cp` chunks, and each rank takes one from the front and its mirror image from the back,
    so that all have the same causal work. Padding goes at the sample's end, where no real token can see it.
    """
    length = batch.tokens.shape[1]
    padded = length + -length % (tp if cp == 1 else cp * math.lcm(2, tp))
    if cp == 1 and padded == length:
        return batch
    columns = torch.arange(padded)
    if cp > 1:
        chunks = columns.view(2 * cp, -1)
        columns = torch.cat([chunks[cp_rank], chunks[-1 - cp_rank]])
    real = columns.clamp(max=length - 1)
    taken = batch.map(on_host).map(lambda tensor: tensor.index_select(1, real) if tensor.ndim > 1 else tensor)
    taken = replace(taken, labels=taken.labels.masked_fill(columns >= length, IGNORE))
    return taken.map(partial(to_device, device=batch.tokens.device))


def equal_batches(batches: Sequence[Batch], count: int) -> list[Batch]:
    """The same samples as `count` micro-batches of one size."""
    present = [name for name, value in vars(batches[0]).items() if value is not None]
    whole = Batch(**{name: torch.cat([on_host(getattr(batch, name)) for batch in batches]) for name in present})
    size = -(-len(whole) // count)
    rows = torch.arange(count * size)
    padded = whole.map(lambda tensor: tensor[rows.clamp(max=len(whole) - 1)])
    padded.labels[len(whole) :] = IGNORE
    return padded.map(partial(to_device, device=batches[0].tokens.device)).split(size)
