"""Keeping the passwords and signed queries of URLs out of messages and records."""

import re

USER = r"(?<=://)(?:[^\s/@]*|[^\s/:@]*:(?!\d+/)[^\s@]*)@"
"""A password may hold a slash, as AWS's secret keys do. Digits after the colon are a port."""
_QUERY = r"(https?:/[^\s?'\"]*)\?(?:[^\s'\"]*[^\s'\").,:])?"
"""Punctuation at its end belongs to the sentence."""


def redact(text: str) -> str:
    return re.sub(_QUERY, r"\1", re.sub(USER, "", text)) if ":/" in text else text
