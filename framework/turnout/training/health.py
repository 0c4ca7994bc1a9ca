"""Telling from a run's metrics that it has diverged, or cannot go on. Every rank comes to the same answer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from turnout.base.errors import RunError

_WINDOW = 10
"""The steps that the loss is averaged over, and the number of high losses that make a divergence."""


@dataclass
class Health:
    """How the loss has gone. Checkpoints keep it."""

    seen: int = 0
    loss: float | None = None
    """The latest."""
    mean: float = 0.0
    best: float = 0.0
    """The lowest that `mean` has been."""
    noise: float = 0.0
    """The mean change of the loss from one step to the next."""
    step: int = 0
    good_step: int = 0
    """The last step at which the loss was near its best."""
    high_steps: int = 0
    """The steps since then whose loss was far above it."""

    def add(self, step: int, loss: float | None) -> None:
        if not self.seen and loss is not None:
            self.mean = self.best = loss
        margin, weight = self._margin, 1 / min(self.seen + 1, _WINDOW)
        high = loss is None or loss > self.best + margin
        if loss is not None:
            # Capped, so that one spike is soon forgotten.
            self.mean += weight * (min(loss, self.best + 2 * margin) - self.mean)
            if not high and not self.high_steps and self.loss is not None:
                self.noise += weight * (abs(loss - self.loss) - self.noise)
            self.seen += 1
        if not high and not self.high_steps:
            self.best = self.mean if self.seen <= _WINDOW else min(self.best, self.mean)
        # A run that has diverged must get all the way back.
        if not high and self.mean <= self.best + (0 if self.diverged else margin / 4):
            self.good_step, self.high_steps = step, 0
        self.step, self.loss, self.high_steps = step, loss, self.high_steps + high

    @property
    def good_through(self) -> int | None:
        """`good_step`, if the loss has been worse since."""
        return self.good_step if self.good_step < self.step else None

    @property
    def diverged(self) -> bool:
        return self.high_steps >= _WINDOW

    @property
    def ends_badly(self) -> bool:
        """Whether to call it a divergence when no more steps will come to tell."""
        return self.high_steps >= 3 or (self.loss or 0) > self.best + 3 * self._margin

    @property
    def _margin(self) -> float:
        """How far above the best a loss must be to count as high, in nats. Wider until the noise is known."""
        return max(0.5 if self.seen >= _WINDOW else 1.5, self.best / 4, 4 * self.noise)


class SkipLimit:
    """Ends a run whose steps are all skipped."""

    def __init__(self, limit: int) -> None:
        self._limit, self._futile, self._scale = limit, 0, 0.0

    def add(self, metrics: Mapping[str, Any]) -> None:
        # While the loss scale is still falling, skipping may yet help.
        self._futile = self._futile + (metrics["loss_scale"] >= self._scale) if metrics["skipped"] else 0
        self._scale = metrics["loss_scale"]

    def check(self, latest: Mapping[str, Any], *, last: bool) -> None:
        if self._futile >= self._limit or (last and latest["loss"] is None):
            what = "loss is" if latest["loss"] is None else "gradients are"
            raise RunError(
                f"The run has diverged: at step {latest['step']} the {what} not finite (NaN or infinite). "
                "Earlier checkpoints are kept. Try a lower optimizer.lr, or a wider precision.dtype."
            )
