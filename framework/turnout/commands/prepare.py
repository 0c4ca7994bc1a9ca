"""`turnout prepare`"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from turnout.data.preparation import prepare_folder
from turnout.data.prepared import Manifest


def prepare(
    inputs: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    tokenizer: str = "auto",
    start_token: bool = True,
    chat_template: str | Path | None = None,
    **options: Any,
) -> Manifest:
    """Tokenize files, folders and globs into `out`, unless it already holds them. Nothing is overwritten.

    `options` are those that a recipe puts beside a path, such as `field`, `split`, `dtype` and `source`.
    """
    paths = [inputs] if isinstance(inputs, str | Path) else inputs
    given = {key: value for key, value in options.items() if value is not None}
    return prepare_folder(paths, out, str(tokenizer), start_token, str(chat_template) if chat_template else None, given)
