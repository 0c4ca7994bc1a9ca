"""A recipe's `data` section."""

import glob
import re
from datetime import date
from itertools import takewhile
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ByteSize, ConfigDict, Field, field_validator, model_serializer, model_validator

from turnout.contracts.options import Auto, Options, PathOrName, RecipePath

_NAME = r"[\w.-]{1,64}"


class SourceSettings(Options):
    """One body of data. Any other key is an option of its source."""

    model_config = ConfigDict(extra="allow")

    path: RecipePath | None = None
    """A file, a folder or a glob, on a disk or as a URL."""
    source: str | None = None
    """The plugin that reads it. By default, the one that knows the files."""
    weight: Annotated[float, Field(ge=1e-9, le=1e15)] | None = None
    """Its share of the samples, against the other weights. With no weights, shares follow sizes."""
    name: str | None = None
    """Its validation loss is also recorded as `val_loss/NAME`. Sources with one name count as one set."""

    @property
    def default_name(self) -> str:
        """The last part of the path before any wildcard, without its extensions."""
        parts = takewhile(lambda part: not glob.has_magic(part), self.path.parts if self.path else [str(self.source)])
        return "_".join(re.findall(_NAME, list(parts)[-1].lstrip(".").partition(".")[0]))[:60] or "data"

    @field_validator("name")
    @classmethod
    def _fit_for_a_key(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(_NAME, name):
            raise ValueError("a name has up to 64 letters, digits, dots, hyphens and underscores")
        return name

    @model_validator(mode="after")
    def _names_something(self) -> Self:
        if self.path is None and self.source is None:
            raise ValueError("give a path or a source")
        return self

    @model_serializer(mode="wrap")
    def _as_written(self, serialize: Any) -> Any:
        """Leave out what is not set, and give a path alone as a string."""
        entries = {key: value for key, value in serialize(self).items() if value is not None}
        return entries["path"] if entries.keys() == {"path"} else entries


def _as_entries(value: Any) -> Any:
    items = value if isinstance(value, list | tuple) else [] if value is None else [value]
    if any(isinstance(item, list | bool) or item is None for item in items):
        raise ValueError("write a path, {path: ..., weight: ...}, or a list of these")
    return [item if isinstance(item, dict | SourceSettings) else {"path": item} for item in items]


_AsWritten = str | SourceSettings | list[str | SourceSettings] | None
Sources = Annotated[tuple[SourceSettings, ...], BeforeValidator(_as_entries, json_schema_input_type=_AsWritten)]


class DataSettings(Options):
    """What a run reads."""

    train: Sources = ()
    """Text, token files or a prepared folder: a path, `{path, source, weight, name, option...}`, or a list of these."""
    val: Sources = ()
    """Held-out data, written in the same way but without weights."""
    val_fraction: Annotated[float, Field(ge=0, lt=1)] | None = None
    """Hold out this much of the end of each training source instead."""
    tokenizer: PathOrName = "auto"
    """`bytes`, a Hugging Face name, or a tokenizer.json. `auto` is the model's or the data's, else bytes for text."""
    start_token: bool | Auto = "auto"
    """Begin each document with the tokenizer's start token, if it adds one. `auto` follows a saved run."""
    chat_template: PathOrName | None = None
    """A Jinja file, or a model whose template to take, in place of the tokenizer's. Its special tokens are added."""
    chat_date: date | Auto = "auto"
    """The date that a chat template writes, if it writes one. `auto` is the day on which the run began."""
    loss_on: Literal["assistant", "all"] = "assistant"
    """Which tokens of a conversation have a loss."""
    shuffle: bool = True
    """Draw the samples in a new order each epoch."""
    cache_limit: Annotated[ByteSize, Field(ge=2**22)] | Auto = "auto"
    """What a machine may keep of streamed or unpacked shards, such as 50GB. `auto` is half of the disk's free room."""
    mask_documents: bool = False
    """Stop attention at the start of each token's document."""
    end_of_document: Annotated[int, Field(ge=0)] | None = None
    """The id that ends a document in token files, for `mask_documents`. By default, the tokenizer's."""
    start_of_document: Annotated[int, Field(ge=0)] | Auto | None = "auto"
    """The id that begins one, for `mask_documents`. `auto` is the tokenizer's start token, and null is none."""

    @field_validator("train")
    @classmethod
    def _all_weighted_or_none(cls, sources: Sources) -> Sources:
        if len({source.weight is None for source in sources}) > 1:
            raise ValueError("give every source a weight, or none of them")
        return sources

    @field_validator("val")
    @classmethod
    def _unweighted(cls, sources: Sources) -> Sources:
        if any(source.weight is not None for source in sources):
            raise ValueError("validation counts every token once, so it takes no weights")
        return sources

    @model_validator(mode="after")
    def _one_way_to_validate(self) -> Self:
        if self.val and self.val_fraction:
            raise ValueError("set val or val_fraction, not both")
        return self
