"""The ways in which a command ends badly, and the wording that their messages share."""

import difflib
import errno
import os
import traceback
from collections.abc import Iterable

from turnout.base.redaction import redact

_NO_ROOM = (*map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)), "No usable temporary directory")
"""How a full disk shows, also in the errors of PyTorch and `tempfile`, which do not keep its number."""


class _Redacted(Exception):
    def __str__(self) -> str:
        return redact(super().__str__())


class UserError(_Redacted):
    """A mistake that the user can mend. The message names the cause and the remedy. Exit status 2."""


class RunError(_Redacted):
    """A run that started and cannot go on. Exit status 1."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped a run, which has saved its progress. The exit status is 128 plus the signal's number."""

    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.signal_number = signal_number


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the host refused an allocation. PyTorch has no class for that, and raises `RuntimeError`."""
    words = ("DefaultCPUAllocator: can't allocate memory", "DefaultCPUAllocator: not enough memory", "std::bad_alloc")
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(w in str(error) for w in words))


def failure_of(error: BaseException) -> tuple[str, int]:
    """What to tell the user of an error, and the exit status. Only a fault in some code gets a traceback."""
    if isinstance(error, Interrupted):
        return "", 128 + error.signal_number
    if isinstance(error, UserError | RunError):
        message = str(error)
    elif is_out_of_memory(error):
        message = f"Out of memory. Use a smaller size, or a machine with more.\n{error}".rstrip()
    elif isinstance(error, OSError | RuntimeError) and any(words in str(error) for words in _NO_ROOM):
        message = f"A file cannot be written: {str(error).splitlines()[0]}. Make room, and run the command again."
    else:
        return redact("".join(traceback.format_exception(error)).rstrip()), 1
    return "\n".join([message, *getattr(error, "__notes__", ())]), 2 if isinstance(error, UserError) else 1


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known word nearest to a mistyped one, or else all of them."""
    choices = sorted(known)
    if nearest := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none to choose from."
