"""What the checkpoint of a run with an adapter records, beside the weights that it trained."""

from typing import Any

from pydantic import BaseModel

from turnout.model.adapter import Target


class Base(BaseModel, frozen=True, defer_build=True):
    """The model whose frozen weights a checkpoint leaves out."""

    location: str
    """A folder, one checkpoint of a run, or a Hub model as `name@commit`."""
    fingerprint: str
    vocab_size: int
    """Before the run added rows for any new tokens."""


class Adaptation(BaseModel, frozen=True, defer_build=True):
    adapter: dict[str, Any]
    """The recipe's section: a name, and options."""
    targets: list[Target]
    parameters: list[str]
    """Those that it added."""
    base: Base | None
    """None if the run started from random weights. The checkpoint then holds those too."""
