"""What a launch does by the wall clock. Ranks' clocks differ, so each only wishes, and a step tells all of them."""

import math
import time
from collections.abc import Callable

from turnout.recipe.settings import Settings

SAVE, STOP = 1, 2
"""The ranks' wishes are added up. Only rank 0 wishes to save, so an odd sum means that, and one above 1 a stop."""
_STEPS_AHEAD = 3
"""A wish takes effect a step after the one that carries it on a GPU, and the next chance is one step later still."""


class Clock:
    def __init__(self, settings: Settings, rank: int, signalled: Callable[[], bool], elapsed: float) -> None:
        """`elapsed` is how many seconds of the launch have already gone."""
        now = time.monotonic()
        self._signalled = signalled
        self._limit = now - elapsed + 60 * (settings.train.max_minutes or math.inf)
        self._interval = 60 * settings.checkpoint.minutes if rank == 0 and settings.checkpoint.minutes else math.inf
        self._saved = now
        self._stepping, self._step_seconds = False, 0.0

    def wishes(self, step_seconds: float) -> int:
        """For the step that begins now, given how long the last one took."""
        # One slow step, such as the first with its compiling, says nothing about the next.
        ahead = _STEPS_AHEAD * min(step_seconds, self._step_seconds)
        self._stepping, self._step_seconds = True, step_seconds
        if saving := time.monotonic() + ahead >= self._saved + self._interval:
            self.saved()
        return SAVE * saving + STOP * self.stops(ahead)

    def stops(self, ahead: float = 0.0) -> bool:
        """Whether this rank wants to stop. However short its limit, a launch gets as far as its first step."""
        return self._signalled() or (self._stepping and time.monotonic() + ahead >= self._limit)

    def saved(self) -> None:
        self._saved = time.monotonic()
