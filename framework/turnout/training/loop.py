"""The loop around the step: when to evaluate, record, save and stop."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from turnout.base.errors import RunError
from turnout.data.loader import training_batches
from turnout.training.assembly import Job
from turnout.training.step import PendingStep, finite, train_step
from turnout.training.validation import validation_loss

Metrics = dict[str, Any]


def run_steps(
    job: Job, steps: range, record: Callable[[Metrics], None], save: Callable[[int], None], stop: Callable[[], bool]
) -> int:
    """Train until `steps` end or some rank is asked to `stop`, and return the last step, which is saved."""
    plan, settings = job.plan, job.plan.recipe.settings
    device, ranks = plan.device.torch, plan.layout.data
    # A GPU's results are read one step late, so that it always has work queued.
    lag = 1 if device.type == "cuda" else 0
    pending: deque[PendingStep] = deque()
    watchdog, stopping = _Watchdog(settings.train.max_skipped_steps), False
    loading = training_batches(
        plan.data,
        job.partitioner,
        rank=ranks.rank,
        steps=steps,
        seed=settings.seed,
        dropout=plan.shape.dropout > 0,
        device=device,
    )
    with loading as batches:
        clock = time.perf_counter()
        for step, batch in zip(steps, batches, strict=True):
            pending.append(train_step(job, step, batch, stop()))
            evaluating = plan.data.validation_tokens and _due(step, settings.eval.every, settings.train.steps)
            saving = _due(step, settings.checkpoint.every, steps[-1])
            while len(pending) > (0 if evaluating or saving or stopping else lag):
                outcome = pending.popleft().outcome()
                now = time.perf_counter()
                metrics, clock = outcome.metrics | {"step_seconds": now - clock}, now
                if evaluating and not pending:
                    metrics["val_loss"] = finite(validation_loss(job.model, plan.data, ranks, plan.micro_batch, device))
                stopping |= outcome.stop
                record(metrics)
                watchdog.check(metrics, last=not pending and (stopping or step == steps[-1]))
            # Weights that give no finite loss must not push a good checkpoint out.
            if (saving or stopping) and metrics["loss"] is not None:
                save(step)
            if stopping:
                return step
            if evaluating or saving:
                clock = time.perf_counter()
    return steps[-1]


def _due(step: int, every: int, last: int) -> bool:
    return step == last or (every > 0 and step % every == 0)


class _Watchdog:
    """Ends a run that cannot recover."""

    def __init__(self, limit: int) -> None:
        self._limit, self._futile, self._scale = limit, 0, 0.0

    def check(self, metrics: Metrics, *, last: bool) -> None:
        # While the loss scale is still falling, skipping may yet help.
        self._futile = self._futile + (metrics["loss_scale"] >= self._scale) if metrics["skipped"] else 0
        self._scale = metrics["loss_scale"]
        if self._futile >= self._limit or (last and metrics["loss"] is None):
            what = "loss is" if metrics["loss"] is None else "gradients are"
            raise RunError(
                f"At step {metrics['step']} the {what} not finite (NaN or infinite), and the run cannot recover. "
                "Earlier checkpoints are kept. Try a lower optimizer.lr, or a wider precision.dtype."
            )
