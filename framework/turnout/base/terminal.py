"""Users' text on its way to a terminal."""

import re

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with each control character but tab and newline written as an escape, so that it stays text."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
