"""One pass over the validation data: the same code for every mesh and precision."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from turnout.base.collective import sum_over_ranks
from turnout.contracts.batch import IGNORE
from turnout.contracts.mesh import ShardedModel
from turnout.data.loader import validation_batches
from turnout.training.plan import Plan

VAL_LOSS = "val_loss"


def validation_losses(
    model: ShardedModel,
    plan: Plan,
    micro_batch: int,
    max_tokens: int | None = None,
    report: Callable[[int], None] = lambda tokens: None,
) -> dict[str, float]:
    """The mean loss over the validation data as `val_loss`, and over each named set as `val_loss/NAME`.

    With `max_tokens`, a source's loss is that of a fixed part of it, and still counts by the source's whole size.
    After each batch, `report` hears about how many tokens all ranks have done.
    """
    data, ranks, device = plan.data, plan.layout.data, plan.device.torch
    sizes = [span.labels for span in data.validation]
    limits = _shares([span.windows for span in data.validation], max_tokens and max_tokens // data.seq_len)
    sums, done = torch.zeros(len(sizes), 2, dtype=torch.float64, device=device), 0
    for span, limit, (loss, tokens) in zip(data.validation, limits, sums, strict=True):
        # Several micro-batches a call keep a pipeline busy, and let sharded weights be gathered once for all of them.
        alone = replace(data, validation=[span])
        for batch in validation_batches(alone, ranks=ranks, size=8 * micro_batch, device=device, limit=limit):
            if done:
                report(done)
            loss += model.forward(batch.split(micro_batch))
            tokens += (batch.labels != IGNORE).sum()
            done = min(done + ranks.size * batch.labels.numel(), data.validation_tokens)
    report(data.validation_tokens)
    losses, counts = sum_over_ranks(sums).cpu().T
    means = losses / (counts / (plan.world.size // ranks.size))
    return {VAL_LOSS: _pooled(means, sizes, range(len(sizes)))} | {
        f"{VAL_LOSS}/{name}": _pooled(means, sizes, sources) for name, sources in data.validation_sets.items()
    }


def _pooled(means: Tensor, sizes: Sequence[int], sources: Sequence[int]) -> float:
    return sum(means[source].item() * sizes[source] for source in sources) / sum(sizes[source] for source in sources)


def _shares(sizes: Sequence[int], total: int | None) -> list[int]:
    """Equal parts of the total, and at least 1. What a small source has no use for goes to the others."""
    shares = list(sizes)
    if total is not None:
        for done, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
            shares[index] = min(sizes[index], max(1, total // (len(sizes) - done)))
            total -= shares[index]
    return shares
