"""The way out of the loop when it does not end by itself: on an error, a stall, or a stop that goes unheard.

When one rank fails, the others are left inside a collective that never ends. Their weights still hold the last
step, though. So each rank has a thread that hears the alarm and saves them, and another that sees to it that the
process ends even if that fails.
"""

import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Self

import torch

from turnout.base.errors import Interrupted, RunError, UserError, failure_of
from turnout.launch.board import Board
from turnout.launch.journal import Journal
from turnout.launch.launcher import end_process, hand_back_failure
from turnout.launch.signals import StopRequest
from turnout.training.ledger import Halted, Ledger
from turnout.training.plan import Plan

STOP_SECONDS = 10.0
"""How long a stop waits for the step under way. torchrun and Kubernetes kill 30 seconds after their signal."""
ANSWER_SECONDS = 10.0
"""How long a rank that is alive may take to answer the others, or to leave the loop."""
_SAVE_SECONDS = 600.0
_LOGGER_SECONDS = 90.0
_TICK_SECONDS = 0.25
_SAVING_SLOWS_CLOCKS_BY = 6
_TRIES = 2


class Stalled(RunError):
    """No step has ended for longer than the recipe allows."""


class Watch:
    """A context around the loop. It ends with the first error of any rank, once the last good step is saved."""

    def __init__(self, plan: Plan, ledger: Ledger, journal: Journal, stop: StopRequest) -> None:
        self.saved = False
        """Set this when the ranks have saved and parted, and only the loggers are left to close."""
        self._plan, self._ledger, self._journal, self._stop = plan, ledger, journal, stop
        self._board = Board(plan.world)
        self._cause: BaseException | None = None
        self._loop_thread = threading.get_ident()
        self._timer = threading.Thread(target=self._keep_time, name="turnout-timer", daemon=True)
        self._rescuer = threading.Thread(target=self._listen, name="turnout-rescuer", daemon=True)
        self._left, self._answered, self._tried = threading.Event(), threading.Event(), threading.Event()

    def __enter__(self) -> Self:
        self._rescuer.start()
        self._timer.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        self._stop.interrupt(None)
        if error is not None:
            self._sound(error)
        self._left.set()
        self._timer.join()
        if error is not None and self._cause is not None:
            self._journal.close(failure_of(self._cause)[1])  # If it was a logger that was stuck, the others are open.
            if self._cause is not error:
                raise self._cause from None

    def _sound(self, cause: BaseException) -> None:
        self._cause = self._cause or cause
        self._ledger.halted = True

    def _keep_time(self) -> None:
        self._wait_for_trouble()
        if self._cause is None:
            self._rescuer.join(ANSWER_SECONDS)
            return
        # Each part of the rescue may hang in its turn: on the store, on a device or a disk, and in a logger.
        if self._answered.wait(3 * ANSWER_SECONDS) and self._tried.wait(_SAVE_SECONDS):
            self._rescuer.join(_LOGGER_SECONDS)
        if not self._left.is_set():
            self._stop.interrupt(Halted("it made no progress"))
        if not self._left.wait(ANSWER_SECONDS):
            end_process(self._cause)

    def _wait_for_trouble(self) -> None:
        timeout = self._plan.recipe.settings.train.timeout(self._plan.world.size)
        quiet = unheard = 0.0
        beats, then = self._ledger.beats, time.monotonic()
        while self._cause is None and not self._left.wait(_TICK_SECONDS):
            # Time in which the process was suspended does not count, and a save is given longer than a step.
            passed, then = min(time.monotonic() - then, 4 * _TICK_SECONDS), time.monotonic()
            slowed = passed / _SAVING_SLOWS_CLOCKS_BY if self._ledger.saving or self.saved else passed
            quiet, beats = 0.0 if self._ledger.beats != beats else quiet + slowed, self._ledger.beats
            unheard += slowed if self._stop.poll() else 0
            if unheard > STOP_SECONDS:
                self._sound(Interrupted(self._stop.signal_number))
            elif self.saved and quiet > _LOGGER_SECONDS / _SAVING_SLOWS_CLOCKS_BY:
                self._sound(RunError("The run is saved, and a logger does not close."))
            elif not self.saved and timeout and quiet > timeout:
                advice = "If a step can take that long, raise train.timeout_seconds."
                self._sound(Stalled(f"The run has stalled: no step has ended for {timeout:g} seconds. {advice}"))

    def _listen(self) -> None:
        alarm = None
        while self._cause is None and not self._left.wait(_TICK_SECONDS):
            with suppress(RuntimeError):  # The store may go with the node that has it.
                if not self.saved and (alarm := self._board.alarm()) is not None:
                    self._sound(_as_error(**alarm))
        try:
            if self._cause is not None and not self.saved:
                self._rescue(self._cause, own=alarm is None)
        finally:
            self._answered.set()
            self._tried.set()

    def _rescue(self, cause: BaseException, *, own: bool) -> None:
        message, status = failure_of(cause)
        try:
            self._board.post_alarm({"rank": self._plan.world.rank, "message": message, "status": status})
            places = self._board.roll_call(_place(self._loop_thread), ANSWER_SECONDS)
            if isinstance(cause, Stalled):
                cause.add_note(_who_is_where(places))
            report = self._on_own_stream(self._save)
        except Exception as error:
            report, problem = None, f"The steps since the last checkpoint are not saved: {str(error).rstrip('.')}."
            if isinstance(cause, Interrupted):
                self._cause = cause = RunError(f"The run did not stop by itself. {problem}")
            elif str(error) not in message:
                cause.add_note(problem)
        self._answered.set()
        self._tried.set()
        message, status = failure_of(cause)
        if own and not isinstance(cause, Interrupted):
            hand_back_failure(message, status)  # Before the ranks that only heard of it can.
        if report:
            self._journal.note(report)
        if self._left.is_set() or not self._journal.in_logger:
            self._ledger.sum_up()
            self._journal.close(status)
        if report is not None:
            with suppress(RuntimeError, RunError):  # A launcher ends all ranks when the first one exits.
                self._board.roll_call(None, _LOGGER_SECONDS)

    def _save(self) -> str:
        """Save the step that all ranks hold, and return what to tell the user."""
        for tries_left in reversed(range(_TRIES)):
            step = self._common_step()
            self._answered.set()
            try:
                saved = self._ledger.close(step, failed=True, idle=self._left.is_set())
                return f"Stopped and saved at step {step}." if saved else ""
            except RunError:
                # A loop that is only slow may end one more step during the copy, and no more than one.
                if not tries_left:
                    raise
        return ""

    def _common_step(self) -> int:
        """Ranks may be a moment apart, or in an update. All get the same answers, and so give up together."""
        position, began = self._ledger.position, time.monotonic()
        while True:
            waited, left = time.monotonic() - began, self._left.is_set()
            # A GPU may yet end a step that the loop had queued. An update that an error has cut short never ends.
            early = left and position.queued and waited < ANSWER_SECONDS / 2
            answer = None if early else position.step, (left and position.torn) or waited > ANSWER_SECONDS
            steps, given_up = zip(*self._board.roll_call(answer, ANSWER_SECONDS), strict=True)
            if steps[0] is not None and len(set(steps)) == 1:
                return int(steps[0])
            if any(given_up):
                raise RunError("an update of the weights was left half done")
            time.sleep(_TICK_SECONDS)

    def _on_own_stream(self, function: Callable[[], str]) -> str:
        """On a GPU, copies on the loop's stream would queue behind the collective that is stuck."""
        if self._plan.device.type != "cuda":
            return function()
        torch.cuda.set_device(self._plan.device.torch)
        with torch.cuda.stream(torch.cuda.Stream()):
            return function()


def _place(thread: int) -> str:
    frame = traceback.extract_stack(sys._current_frames()[thread], limit=1)[0]
    return f"{frame.name} ({frame.filename}:{frame.lineno})"


def _who_is_where(places: Sequence[str]) -> str:
    """The rarest places come first, since most ranks are only waiting for the one that has stalled."""
    ranks = defaultdict(list)
    for rank, place in enumerate(places):
        ranks[place].append(rank)
    lines = [
        f"  Rank {first}{f' and {len(others)} more are' if others else ' is'} in {place}"
        for place, (first, *others) in sorted(ranks.items(), key=lambda item: len(item[1]))
    ]
    return "\n".join(lines[:4])


def _as_error(rank: int, message: str, status: int) -> BaseException:
    """Another rank's alarm, as this rank's error."""
    if status > 128:
        return Interrupted(status - 128)
    # That rank shows its traceback, and once is enough.
    gist = message.splitlines()[-1] if message.startswith("Traceback") else message
    return UserError(message) if status == 2 else RunError(f"Rank {rank} failed: {gist}")
