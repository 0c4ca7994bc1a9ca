"""One optimizer step: the same code for every mesh and precision."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from turnout.base.collective import sum_over_ranks
from turnout.contracts.batch import IGNORE, Batch
from turnout.contracts.mesh import Objective
from turnout.training.assembly import Job


@dataclass(frozen=True)
class Outcome:
    """What a step came to. It is the same on every rank."""

    metrics: dict[str, Any]
    wishes: int
    """The sum of all ranks' wishes to save or stop."""


class PendingStep:
    """A step that the device may still be running. Only `outcome` waits for it."""

    def __init__(self, step: int, lr: float, loss_scale: float, numbers: Tensor, terms: list[str]) -> None:
        self._known, self._terms = (step, lr, loss_scale), terms
        self._numbers = numbers.to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream().record_event() if numbers.is_cuda else None

    def outcome(self) -> Outcome:
        if self._copied is not None:
            self._copied.synchronize()
        (step, lr, loss_scale), (loss, grad_norm, skipped, wishes, *terms) = self._known, self._numbers.tolist()
        metrics = {"step": step, "loss": finite(loss), "grad_norm": finite(grad_norm), "lr": lr}
        metrics |= {"skipped": bool(skipped), "loss_scale": loss_scale}
        return Outcome(metrics | dict(zip(self._terms, map(finite, terms), strict=True)), int(wishes))


def train_step(
    job: Job, step: int, batch: Batch, wishes: int = 0, updating: Callable[[list[Tensor]], None] = lambda grads: None
) -> PendingStep:
    """Run a step on this data rank's samples. `wishes` ride along on the step's reduction, so all ranks hear them.

    Nothing writes to the weights before `updating` is called, with the gradients.
    """
    plan, optimizer = job.plan, job.optimizer
    recipe = plan.recipe
    lr = recipe.optimizer.options.lr * recipe.schedule.options.factor(step, recipe.settings.train.steps)
    loss_scale = optimizer.mixin.get_grad_div_scale()
    job.gpt.step.fill_(step)

    # The loss is a sum over the global batch's real tokens, divided by their count: never a mean of means.
    ranks_per_sample = plan.world.size // plan.layout.data.size
    tokens = (sum_over_ranks((batch.labels != IGNORE).sum()) // ranks_per_sample).clamp(min=1).float()
    share, grads = job.model.forward_backward(batch.split(plan.micro_batch), Objective(optimizer.mixin, tokens))
    grads = [grad for weight, grad in zip(job.model.weights, grads, strict=True) if weight.trainable]

    terms = job.terms.shares(like=share)
    own_norm = job.tallies.vetoed(optimizer.squared_norm(grads))
    sums = sum_over_ranks(torch.stack([share, own_norm, torch.full_like(share, wishes), *terms.values()]))
    loss_sum, squared_norm, all_wishes, *term_sums = sums
    updating(grads)
    grad_norm, skipped = optimizer.step(grads, squared_norm, lr)
    figures = {name: total / tokens for name, total in zip(terms, term_sums, strict=True)} | job.tallies.close(skipped)
    numbers = [loss_sum / tokens, grad_norm, skipped, all_wishes, *figures.values()]
    return PendingStep(step, lr, loss_scale, torch.stack(numbers), list(figures))


def finite(value: float) -> float | None:
    """JSON has no NaN or infinity, so they are written as null."""
    return value if math.isfinite(value) else None
