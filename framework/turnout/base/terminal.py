"""Users' text on its way to a terminal."""

import re
import select
import sys
from contextlib import suppress
from typing import TextIO

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with each control character but tab and newline written as an escape, so that it stays text."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def takes_output(stream: TextIO | None, seconds: float = 0) -> bool:
    """False if a write would block for longer than this, as it does in a pipe that nobody reads."""
    if stream is None:
        return False
    with suppress(OSError, ValueError):  # It has no descriptor, or a write will tell what is wrong with it.
        return bool(select.select([], [stream], [], seconds)[1])
    return True


def tell(text: str) -> None:
    """Print to standard error, if that can be done."""
    if takes_output(sys.stderr, 1):
        with suppress(OSError, ValueError):
            print(printable(text), file=sys.stderr, flush=True)
