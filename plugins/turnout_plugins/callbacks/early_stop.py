"""Ending a run that has begun to overfit."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveInt

from turnout.api import Callback, Run, RunOutline, UserError


class EarlyStop(Callback):
    """Stops the run when a metric has not improved for some evaluations. `checkpoint.keep_best` keeps the best."""

    metric: str = "val_loss"
    """Or `val_loss/NAME`, or a figure that another callback logs at the steps of evaluations."""
    mode: Literal["min", "max"] = "min"
    """Whether lower or higher is better."""
    patience: PositiveInt = 3
    """Stop at this many evaluations in a row with no improvement. Raise it to go on with a stopped run."""
    min_delta: NonNegativeFloat = 0.0
    """An improvement must be larger than this."""

    def check(self, outline: RunOutline) -> None:
        if not outline.validation_metrics:
            raise UserError("it decides at evaluations. Set data.val or data.val_fraction.")
        if self.metric.startswith("val_loss") and self.metric not in outline.validation_metrics:
            raise UserError(f"there is no {self.metric}. Choose from: {', '.join(outline.validation_metrics)}.")

    def on_evaluation(self, run: Run) -> None:
        metrics, state = run.metrics, run.state
        if self.metric not in metrics:
            raise UserError(
                f"early_stop: the evaluation at step {run.step} has no {self.metric}. Log it at each evaluation, "
                f"or choose from: {', '.join(metrics)}."
            )
        if state.get("watched") != [self.metric, self.mode]:
            state |= {"watched": [self.metric, self.mode], "best": None, "waited": 0}
        value, best, sign = metrics[self.metric], state["best"], 1 if self.mode == "max" else -1
        if value is not None and (best is None or sign * (value - best) > self.min_delta):
            state |= {"best": value, "best_step": run.step, "waited": 0}
            return
        state["waited"] += 1
        if state["waited"] >= self.patience and run.step < run.outline.steps:
            since = "" if best is None else f" on {best:.4f}, at step {state['best_step']},"
            run.stop(f"{self.metric} has not improved{since} for {state['waited']} evaluation(s)", for_good=True)
