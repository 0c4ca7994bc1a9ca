"""`eval`, `generate` and `export` from Python. The command line is these and nothing more; torch loads on use.

`model` is a run folder, one of its checkpoints, or a Hugging Face model's name or folder, and each override is
`dotted.key=value`. A mistake raises `UserError`.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from turnout.runs.launcher import hand_back, launch

if TYPE_CHECKING:
    from turnout.inference.generation import LanguageModel

MAX_TOKENS = 200


@dataclass(frozen=True)
class Evaluation:
    """How well a model predicts its validation data."""

    val_loss: float
    """The mean over all `tokens`, in nats."""
    perplexity: float
    bits_per_byte: float | None
    """The summed loss over `bytes`, which compares models with different tokenizers."""
    tokens: int
    bytes: int | None
    """Of those tokens' text in UTF-8. None without a tokenizer."""
    seq_len: int
    step: int | None
    """Of the checkpoint. None for a Hugging Face model."""


def evaluate(model: str | Path, *overrides: str, nproc: int = 1) -> Evaluation:
    """The exact loss on `data.val`, or on the part that the run held out. With `nproc`, local ranks share the work."""
    if nproc != 1:
        return Evaluation(**json.loads(launch(["eval", "--", str(model), *overrides], nproc)))

    from turnout.inference.evaluation import evaluate_model

    result = evaluate_model(str(model), overrides)
    hand_back(json.dumps(asdict(result)))
    return result


def load_model(model: str | Path, *overrides: str) -> LanguageModel:
    """A model in memory, with the methods `generate`, `stream`, `sample` and `logits`."""
    from turnout.inference.generation import LanguageModel

    return LanguageModel(str(model), overrides)


def generate(model: str | Path, *overrides: str, prompt: str = "", **options: Any) -> str:
    """The text that follows a prompt. Options: `max_tokens`, `temperature`, `top_k`, `top_p`, `seed`, `ignore_eos`."""
    return load_model(model, *overrides).generate(prompt, **options)


def export(run: str | Path, folder: str | Path, *, dtype: str = "fp32", tokenizer: str = "auto") -> dict[str, Any]:
    """Write a run into a new or empty folder that Transformers loads, and return its `config.json`."""
    from turnout.interop.exporting import export_run

    return export_run(Path(run), Path(folder), dtype, tokenizer)
