"""From files to batches: tokenizers, prepared corpora, mixing and loading."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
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
    from turnout.data.preparation import prepare_text

    return prepare_text([inputs] if isinstance(inputs, str | Path) else inputs, out, tokenizer, field, encoding)
