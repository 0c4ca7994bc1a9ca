"""The built-in learning-rate schedules: three that begin with a linear warm-up, and one that anneals a branch."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from turnout.api import Auto, Schedule, UserError

Fraction = Annotated[float, Field(ge=0, le=1)]


class _AfterWarmup(Schedule):
    warmup_steps: NonNegativeInt | Annotated[float, Field(gt=0, lt=1)] | Auto = "auto"
    """The steps of a linear rise to the peak, or below 1 their share of the run. `auto` is a tenth, and at most 100."""

    def for_run(self, steps: int, saved: Mapping[str, Any]) -> Self:
        warmup, before = self.warmup(steps), saved.get("warmup_steps")
        # A run that is resumed, extended or branched never goes back into its warm-up unasked.
        if isinstance(before, int) and not isinstance(self.warmup_steps, int):
            warmup = before if self.warmup_steps == "auto" else min(before, warmup)
        return self.model_copy(update={"warmup_steps": warmup})

    def warmup(self, steps: int) -> int:
        if self.warmup_steps == "auto":
            return min(100, math.ceil(steps / 10))
        return self.warmup_steps if isinstance(self.warmup_steps, int) else max(1, round(self.warmup_steps * steps))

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


class Anneal(Schedule):
    """Falls from where a branch leaves its parent, or a resumed run its earlier schedule, to the last step."""

    shape: Literal["linear", "cosine", "sqrt"] = "linear"
    """Of the fall. `sqrt` is one minus the square root of the progress, which falls fastest at first."""
    final_fraction: Fraction = 0.0
    """The learning rate at the last step, as a fraction of the peak."""
    start_step: NonNegativeInt | Auto = "auto"
    """The last step before the fall. `auto` is where this schedule takes over, and 0 in a new run."""
    start_fraction: NonNegativeFloat | Auto = "auto"
    """The learning rate until then, as a fraction of the peak. `auto` is what the run had there, and 1 in a new run."""

    def taking_over(self, step: int, factor: float) -> Self:
        return self._decided({"start_step": step, "start_fraction": factor})

    def for_run(self, steps: int, saved: Mapping[str, Any]) -> Self:
        decided = self._decided({"start_step": 0, "start_fraction": 1.0, **saved})
        if int(decided.start_step) >= steps:
            raise UserError(f"schedule.start_step: {decided.start_step} leaves none of the {steps} steps. Lower it.")
        return decided

    def factor(self, step: int, steps: int) -> float:
        start = 0 if self.start_step == "auto" else self.start_step
        first = 1.0 if self.start_fraction == "auto" else self.start_fraction
        done = max(0, step - start) / (steps - start)
        left = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "sqrt": 1 - math.sqrt(done)}
        return self.final_fraction + (first - self.final_fraction) * left[self.shape]

    def _decided(self, values: Mapping[str, Any]) -> Self:
        undecided = (key for key in ("start_step", "start_fraction") if getattr(self, key) == "auto")
        return self.model_copy(update={key: values[key] for key in undecided})
