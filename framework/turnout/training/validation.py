"""One pass over the validation data: the same code for every mesh and precision."""

from collections.abc import Callable

import torch

from turnout.base.collective import sum_over_ranks
from turnout.base.hardware import World
from turnout.contracts.mesh import ShardedModel
from turnout.data.corpus import Data
from turnout.data.loader import validation_batches


def validation_loss(
    model: ShardedModel,
    data: Data,
    ranks: World,
    micro_batch: int,
    device: torch.device,
    report: Callable[[int], None] | None = None,
) -> float:
    """The mean loss over every token of the validation data. `report` hears how many all ranks have done."""
    total, done = torch.zeros((), dtype=torch.float64, device=device), 0
    # Several micro-batches a call keep a pipeline busy, and let sharded weights be gathered once for all of them.
    for batch in validation_batches(data, ranks=ranks, size=8 * micro_batch, device=device):
        total += model.forward(batch.split(micro_batch))
        if report is not None:
            report(done := min(done + ranks.size * batch.labels.numel(), data.validation_tokens))
    return sum_over_ranks(total).item() / data.validation_tokens
