"""The loop around the step: when to save, evaluate, record and stop. However it ends, `Ledger.close` comes next."""

from contextlib import suppress

from turnout.base.collective import on_any_rank
from turnout.data.loader import training_batches
from turnout.training.assembly import Job
from turnout.training.clock import Clock
from turnout.training.ledger import Ledger
from turnout.training.plan import Plan
from turnout.training.step import finite, train_step
from turnout.training.validation import validation_losses


def run_steps(job: Job, steps: range, ledger: Ledger, clock: Clock) -> None:
    """Train until `steps` end or some rank wishes to stop."""
    plan, settings = job.plan, job.plan.recipe.settings
    # A GPU's results are read one step late, so that it always has work queued.
    lag = 1 if plan.device.type == "cuda" else 0
    if ledger.latest:  # The last launch saved this step, and ended before it had completed its line.
        if evaluates(plan, ledger.latest["step"]):
            _evaluate(job, ledger, clock)
        ledger.record()
    if ledger.stopping or not steps:
        return
    with training_batches(
        plan.data,
        job.partitioner,
        rank=plan.layout.data.rank,
        steps=steps,
        seed=settings.seed,
        dropout=plan.needs_dropout_keys,
        device=plan.device.torch,
    ) as batches:
        ledger.restart_clock()
        for step, batch in zip(steps, batches, strict=True):
            wishes = clock.wishes(ledger.latest.get("step_seconds", 0.0))
            ledger.add(step, train_step(job, step, batch, wishes, ledger.position.begin_update))
            ledger.read(step - lag)
            last = ledger.stopping or step == steps[-1]
            saving, evaluating = last or ledger.save_wanted or _saves(plan, step), evaluates(plan, step)
            if saving or evaluating:
                ledger.read(step)
                if saving or ledger.stopping:
                    ledger.save(last=last)
                    clock.saved()
                if evaluating:
                    _evaluate(job, ledger, clock)
                ledger.restart_clock()
            ledger.record(last=last or ledger.stopping)
            if ledger.stopping:
                return


def evaluates(plan: Plan, step: int) -> bool:
    """Whether a step's line has a `val_loss`."""
    settings = plan.recipe.settings
    return plan.data.validation_tokens > 0 and (step == settings.train.steps or _due(step, settings.eval.every))


def _saves(plan: Plan, step: int) -> bool:
    settings = plan.recipe.settings.checkpoint
    may_be_best = settings.keep_best > 0 and evaluates(plan, step)
    return may_be_best or _due(step, settings.every) or _due(step, settings.keep_every)


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


class _Abandoned(Exception):
    """A stop cut an evaluation short. The next launch makes up for it."""


def _evaluate(job: Job, ledger: Ledger, clock: Clock) -> None:
    plan = job.plan

    def between_batches(tokens: int) -> None:
        ledger.beat()
        if tokens < plan.data.validation_tokens and on_any_rank(clock.stops(), plan.device.torch):
            ledger.stopping = True
            raise _Abandoned

    with suppress(_Abandoned):
        most = plan.recipe.settings.eval.max_tokens
        losses = validation_losses(job.model, plan, plan.micro_batch, most, between_batches)
        ledger.latest |= {name: finite(loss) for name, loss in losses.items()}
