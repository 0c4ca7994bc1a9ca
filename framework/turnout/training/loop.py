"""The loop around the step: when to save, evaluate, record and stop. However it ends, `Ledger.close` comes next."""

from collections.abc import Callable
from contextlib import suppress

from turnout.base.collective import on_any_rank
from turnout.data.loader import training_batches
from turnout.training.assembly import Job
from turnout.training.ledger import Ledger
from turnout.training.plan import Plan
from turnout.training.step import finite, train_step
from turnout.training.validation import validation_loss


def run_steps(job: Job, steps: range, ledger: Ledger, stop: Callable[[], bool]) -> None:
    """Train until `steps` end or some rank is asked to `stop`."""
    plan, settings = job.plan, job.plan.recipe.settings
    # A GPU's results are read one step late, so that it always has work queued.
    lag = 1 if plan.device.type == "cuda" else 0
    if ledger.latest:  # The last launch saved this step, and ended before it had completed its line.
        if evaluates(plan, ledger.latest["step"]):
            _evaluate(job, ledger, stop)
        ledger.record()
    if ledger.stopping or not steps:
        return
    with training_batches(
        plan.data,
        job.partitioner,
        rank=plan.layout.data.rank,
        steps=steps,
        seed=settings.seed,
        dropout=plan.shape.dropout > 0,
        device=plan.device.torch,
    ) as batches:
        ledger.restart_clock()
        for step, batch in zip(steps, batches, strict=True):
            ledger.add(step, train_step(job, step, batch, stop(), ledger.position.begin_update))
            ledger.read(step - lag)
            last = ledger.stopping or step == steps[-1]
            saving, evaluating = last or _due(step, settings.checkpoint.every), evaluates(plan, step)
            if saving or evaluating:
                ledger.read(step)
                if saving or ledger.stopping:
                    ledger.save(last=last)
                if evaluating:
                    _evaluate(job, ledger, stop)
                ledger.restart_clock()
            ledger.record(last=last or ledger.stopping)
            if ledger.stopping:
                return


def evaluates(plan: Plan, step: int) -> bool:
    """Whether a step's line has a `val_loss`."""
    settings = plan.recipe.settings
    return plan.data.validation_tokens > 0 and (step == settings.train.steps or _due(step, settings.eval.every))


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


class _Abandoned(Exception):
    """A stop cut an evaluation short. The next launch makes up for it."""


def _evaluate(job: Job, ledger: Ledger, stop: Callable[[], bool]) -> None:
    plan, device = job.plan, job.plan.device.torch

    def between_batches(tokens: int) -> None:
        ledger.beat()
        if tokens < plan.data.validation_tokens and on_any_rank(stop(), device):
            ledger.stopping = True
            raise _Abandoned

    with suppress(_Abandoned):
        loss = validation_loss(job.model, plan.data, plan.layout.data, plan.micro_batch, device, between_batches)
        ledger.latest["val_loss"] = finite(loss)
