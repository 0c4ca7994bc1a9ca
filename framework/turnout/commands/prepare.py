"""`turnout prepare`"""

from collections.abc import Sequence
from pathlib import Path

from turnout.data.preparation import prepare_text
from turnout.data.prepared import Manifest


def prepare(
    inputs: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    tokenizer: str = "bytes",
    field: str = "text",
    encoding: str = "utf-8",
) -> Manifest:
    """Tokenize files, folders and globs into `out`, unless it already holds them. Nothing is overwritten."""
    return prepare_text([inputs] if isinstance(inputs, str | Path) else inputs, out, tokenizer, field, encoding)
