"""The ways in which a command ends badly, and the wording that their messages share."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the remedy. Exit status 2."""


class RunError(Exception):
    """A run that started and cannot go on. Exit status 1."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped a run, which has saved its progress. The exit status is 128 plus the signal's number."""

    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.signal_number = signal_number


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known word nearest to a mistyped one, or else all of them."""
    choices = sorted(known)
    if nearest := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none to choose from."
