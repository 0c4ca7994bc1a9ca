"""The loop around the step: when to save, evaluate, record and stop. However it ends, `Ledger.close` comes next."""

from contextlib import suppress

from torch import Tensor

from turnout.base.collective import on_any_rank
from turnout.data.loader import training_batches
from turnout.training.assembly import Job
from turnout.training.callbacks import Callbacks
from turnout.training.clock import Clock
from turnout.training.ledger import Ledger
from turnout.training.plan import Plan
from turnout.training.step import finite, train_step
from turnout.training.validation import validation_losses

_LAG = {"cpu": 0, "cuda": 1}
"""A GPU's results are read one step late, so that it always has work queued."""


def run_steps(job: Job, steps: range, ledger: Ledger, clock: Clock, callbacks: Callbacks) -> None:
    """Train until `steps` end or some rank wishes to stop."""
    plan = job.plan

    def updating(grads: list[Tensor]) -> None:
        callbacks.before_update(grads)
        ledger.position.begin_update()

    _complete_saved_step(job, ledger, clock, callbacks)
    if ledger.stopping or not steps:
        return
    with training_batches(
        plan.data,
        job.partitioner,
        ranks=plan.layout.data,
        steps=steps,
        seed=plan.recipe.settings.seed,
        dropout=plan.needs_dropout_keys,
        device=plan.device.torch,
    ) as batches:
        ledger.restart_clock()
        for step, batch in zip(steps, batches, strict=True):
            callbacks.before_step(step)
            wishes = clock.wishes(ledger.latest.get("step_seconds", 0.0))
            ledger.add(step, train_step(job, step, batch, wishes, updating))
            ledger.read(step - _LAG[plan.device.type])
            callbacks.after_step(step)
            last = step == steps[-1]
            if last or ledger.stopping or _saves(plan, ledger, step) or plan.evaluates(step):
                _pause(job, step, ledger, clock, callbacks, last=last)
            ledger.record(last=last or ledger.stopping)
            if ledger.stopping:
                return


def _complete_saved_step(job: Job, ledger: Ledger, clock: Clock, callbacks: Callbacks) -> None:
    """The last launch may have saved a step, and ended before it had evaluated it and written its line."""
    callbacks.start()
    if ledger.latest:
        if job.plan.evaluates(ledger.first):
            _evaluate(job, ledger, clock, callbacks)
        ledger.record()
    callbacks.after_save(ledger.first)


def _pause(job: Job, step: int, ledger: Ledger, clock: Clock, callbacks: Callbacks, *, last: bool) -> None:
    """Save and evaluate. The save runs beside the evaluation, unless it must hold what callbacks make of that."""
    ledger.read(step)
    evaluating = job.plan.evaluates(step)
    if evaluating and callbacks.hear_evaluations:
        _evaluate(job, ledger, clock, callbacks)
    if last or ledger.stopping or _saves(job.plan, ledger, step):
        ledger.save(last=last or ledger.stopping)
        clock.saved()
    if evaluating and not callbacks.hear_evaluations:
        _evaluate(job, ledger, clock, callbacks)
    callbacks.after_save(step)
    ledger.restart_clock()


def _saves(plan: Plan, ledger: Ledger, step: int) -> bool:
    settings = plan.recipe.settings.checkpoint
    due = any(every > 0 and step % every == 0 for every in (settings.every, settings.keep_every))
    return due or ledger.save_wanted or (settings.keep_best > 0 and plan.evaluates(step))


class _Abandoned(Exception):
    """A stop cut an evaluation short. The next launch makes up for it."""


def _evaluate(job: Job, ledger: Ledger, clock: Clock, callbacks: Callbacks) -> None:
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
        callbacks.after_evaluation(ledger.latest["step"])
