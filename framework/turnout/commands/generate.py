"""`turnout generate`

`model` is a run folder, one of its checkpoints, or a Hugging Face model's name or folder, and each override is
`dotted.key=value`. A mistake raises `UserError`.
"""

from pathlib import Path
from typing import Any

from turnout.base.hardware import World
from turnout.commands.language_model import APPLICABLE, LanguageModel, Prompt
from turnout.commands.opening import open_model


def load_model(model: str | Path, *overrides: str) -> LanguageModel:
    """A model in memory, with methods such as `generate`, `stream`, `logits` and `score`, and its `module`."""
    return LanguageModel(open_model(str(model), overrides, APPLICABLE, World()))


def generate(model: str | Path, *overrides: str, prompt: Prompt = "", **options: Any) -> str:
    """The text that follows a prompt, or the answer to a list of messages.

    The options are `chat`, `chat_variables`, `max_tokens`, `temperature`, `top_k`, `top_p`, `seed` and `ignore_eos`.
    """
    return load_model(model, *overrides).generate(prompt, **options)
