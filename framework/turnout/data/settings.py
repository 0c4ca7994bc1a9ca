"""A recipe's `data` section."""

from typing import Annotated

from pydantic import Field

from turnout.plugins.options import Options, PathOrName, RecipePath


class DataSettings(Options):
    """What a run reads."""

    train: RecipePath | None = None
    val: RecipePath | None = None
    val_fraction: Annotated[float, Field(ge=0, lt=1)] | None = None
    tokenizer: PathOrName = "auto"
    shuffle: bool = True
    mask_documents: bool = False
