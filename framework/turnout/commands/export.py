"""`turnout export`"""

from pathlib import Path
from typing import Any

from turnout.base.storage import local_path
from turnout.checkpoints.huggingface.exporting import export_run


def export(run: str | Path, folder: str | Path, *, dtype: str = "fp32", tokenizer: str = "auto") -> dict[str, Any]:
    """Write a run into a new or empty folder that Transformers loads, and return its `config.json`."""
    return export_run(local_path(run), local_path(folder), dtype, tokenizer)
