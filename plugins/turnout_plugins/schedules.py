"""The built-in learning-rate schedules: a linear warm-up, then one of three shapes."""

import math
from abc import abstractmethod
from typing import Annotated

from pydantic import Field, NonNegativeInt

from turnout.api import Schedule

Fraction = Annotated[float, Field(ge=0, le=1)]


class _AfterWarmup(Schedule):
    warmup_steps: NonNegativeInt = 100
    """The rate rises in a straight line, and reaches its peak at this step."""

    def factor(self, step: int, steps: int) -> float:
        return step / self.warmup_steps if step <= self.warmup_steps else self.after_warmup(step, steps)

    @abstractmethod
    def after_warmup(self, step: int, steps: int) -> float: ...


class Constant(_AfterWarmup):
    """Stays at the peak rate."""

    def after_warmup(self, step: int, steps: int) -> float:
        return 1.0


class Cosine(_AfterWarmup):
    """Falls along half a cosine."""

    final_fraction: Fraction = 0.1
    """The rate at the last step, as a fraction of the peak."""

    def after_warmup(self, step: int, steps: int) -> float:
        progress = (step - self.warmup_steps) / (steps - self.warmup_steps)
        return self.final_fraction + (1 - self.final_fraction) * (1 + math.cos(math.pi * progress)) / 2


class WarmupStableDecay(_AfterWarmup):
    """Stays at the peak rate, then falls in a straight line."""

    decay_fraction: Fraction = 0.2
    """The share of all steps that the fall takes."""
    final_fraction: Fraction = 0.0
    """The rate at the last step, as a fraction of the peak."""

    def after_warmup(self, step: int, steps: int) -> float:
        decay_steps = min(self.decay_fraction * steps, steps - self.warmup_steps)
        remaining = min(1.0, (steps - step) / decay_steps) if decay_steps else 1.0
        return self.final_fraction + (1 - self.final_fraction) * remaining
