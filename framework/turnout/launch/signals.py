"""Signals as a request to stop at the next safe point."""

import os
import signal
import threading
from contextlib import ExitStack, suppress
from types import FrameType
from typing import Self

from turnout.base.errors import Interrupted

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
"""What terminals, schedulers and limits send before they kill."""


class StopRequest:
    """While this is entered, a signal only sets it. A second Ctrl-C ends the process at once."""

    def __init__(self) -> None:
        self.signal_number = 0
        self._undo = ExitStack()
        self._arrivals: int | None = None
        self._interruption: Exception | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():
            return self
        for number in STOP_SIGNALS:
            # `nohup` asks for a run that outlives its terminal.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                self._undo.callback(signal.signal, number, signal.signal(number, self._handle) or signal.SIG_DFL)
        self._arrivals, sender = ends = os.pipe()
        for end in ends:
            os.set_blocking(end, False)
            self._undo.callback(os.close, end)
        self._undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(sender, warn_on_full_buffer=False))
        return self

    def __exit__(self, *_: object) -> None:
        self._arrivals = None
        self._undo.close()

    def is_set(self) -> bool:
        return bool(self.signal_number)

    def poll(self) -> bool:
        """`is_set`, for another thread. A handler cannot run while the main thread is in a collective."""
        if self._arrivals is not None:
            with suppress(BlockingIOError):
                for number in filter(STOP_SIGNALS.__contains__, os.read(self._arrivals, 256)):
                    self.signal_number = self.signal_number or number
        return self.is_set()

    def raise_if_set(self) -> None:
        if self.signal_number:
            raise Interrupted(self.signal_number)

    def interrupt(self, error: Exception | None) -> None:
        """Raise an error in the main thread, also out of a sleep or a read. None takes back one that is yet to come."""
        self._interruption = error
        if error is not None and self._arrivals is not None:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if (error := self._interruption) is not None:
            self._interruption = None
            raise error
        self.signal_number = self.signal_number or number
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
