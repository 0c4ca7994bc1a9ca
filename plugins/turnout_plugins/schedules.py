"""The built-in learning-rate schedules: a linear warm-up, then one of three shapes."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt

from turnout.api import Auto, Schedule

Fraction = Annotated[float, Field(ge=0, le=1)]


class _AfterWarmup(Schedule):
    warmup_steps: NonNegativeInt | Auto = "auto"
    """The learning rate rises linearly to its peak at this step. `auto` is a tenth of the run, and at most 100."""

    def for_run(self, steps: int, saved: Mapping[str, Any]) -> Self:
        # A run that is resumed or extended never goes back into its warm-up.
        inherits = self.warmup_steps == "auto" and isinstance(saved.get("warmup_steps"), int)
        return self.model_copy(update={"warmup_steps": saved["warmup_steps"] if inherits else self.warmup(steps)})

    def warmup(self, steps: int) -> int:
        return min(100, math.ceil(steps / 10)) if self.warmup_steps == "auto" else self.warmup_steps

    def factor(self, step: int, steps: int) -> float:
        warmup = self.warmup(steps)
        return step / warmup if step <= warmup else self.after_warmup(step, steps)

    @abstractmethod
    def after_warmup(self, step: int, steps: int) -> float: ...


class Constant(_AfterWarmup):
    """Stays at the peak learning rate."""

    def after_warmup(self, step: int, steps: int) -> float:
        return 1.0


class Cosine(_AfterWarmup):
    """Falls along half a cosine."""

    final_fraction: Fraction = 0.1
    """The learning rate at the last step, as a fraction of the peak."""

    def after_warmup(self, step: int, steps: int) -> float:
        progress = (step - self.warmup(steps)) / (steps - self.warmup(steps))
        return self.final_fraction + (1 - self.final_fraction) * (1 + math.cos(math.pi * progress)) / 2


class WarmupStableDecay(_AfterWarmup):
    """Stays at the peak learning rate, then falls in a straight line."""

    decay_fraction: Fraction = 0.2
    """The share of all steps that the fall takes."""
    final_fraction: Fraction = 0.0
    """The learning rate at the last step, as a fraction of the peak."""

    def after_warmup(self, step: int, steps: int) -> float:
        decay_steps = min(self.decay_fraction * steps, steps - self.warmup(steps))
        remaining = min(1.0, (steps - step) / decay_steps) if decay_steps else 1.0
        return self.final_fraction + (1 - self.final_fraction) * remaining
