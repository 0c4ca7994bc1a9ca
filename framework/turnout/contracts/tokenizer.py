"""A tokenizer, as data sources and checkpoints get it."""

import copy
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

FILES = DEFINITION, CONFIG = "tokenizer.json", "tokenizer_config.json"
LABEL, STARTS = "turnout_name", "turnout_start_token"
GENERIC_CONFIG = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "clean_up_tokenization_spaces": False,
    # Transformers 4 would add `token_type_ids`, whose embeddings GPT-2 adds to its input.
    "model_input_names": ["input_ids", "attention_mask"],
}
"""What a tokenizer's own config is laid over. That class runs a definition as it is written."""


class Tokenizer(ABC):
    name: str
    vocab_size: int
    end_of_document: int | None = None
    """The id that follows each document, if the vocabulary has one."""
    start: tuple[int, ...] = ()
    """The ids that begin each document and prompt: `own_start`, or none where that is turned off."""
    own_start: tuple[int, ...] = ()
    """The ids that Transformers puts before a text."""
    start_id: int | None = None
    """The id of its start token, whether or not documents begin with it."""
    definition: str
    """The content of its tokenizer.json, with the tokens and options that the files beside it add."""
    config: dict[str, Any]
    """Its special tokens, chat template and other settings, as tokenizer_config.json has them."""
    chat_date: date | None = None
    """What a chat template that writes today's date is told. None is the true one."""
    added_tokens: frozenset[str] = frozenset()
    """The tokens that are found in the text before it is split, such as special tokens."""
    context_free = False
    """Whether text may be cut anywhere and the pieces encoded apart."""
    separators: str | None = None
    """The only characters before which text may be cut, if a token can depend on text at any distance up to one."""

    @abstractmethod
    def vocabulary(self) -> dict[str, int]:
        """The id of each token."""

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> tuple[NDArray[np.integer], list[int]]:
        """The texts' ids end to end, with no special tokens added, and how many each has. It uses all cores."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text, with special tokens written out. Ids beyond the vocabulary give nothing."""

    @abstractmethod
    def decode_stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text that `ids` add to the tokens `after`, in whole characters, as the ids arrive."""

    @abstractmethod
    def token_bytes(self) -> NDArray[np.int64]:
        """(vocab_size,): the UTF-8 bytes of text that each id stands for in the middle of a document."""

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self.encode_batch([text])[0].tolist()
        return ids

    def with_start(self, wanted: bool) -> Self:
        """The same tokenizer, with its start token turned on or off."""
        return self if (start := self.own_start if wanted else ()) == self.start else self.replaced(start=start)

    def replaced(self, **attributes: Any) -> Self:
        """A copy with other attributes, which must leave the vocabulary as it is."""
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    @property
    def chat_templates(self) -> dict[str, str]:
        """By name. The usual one is `default`."""
        found = self.config.get("chat_template") or {}
        if isinstance(found, list):
            return {entry["name"]: entry["template"] for entry in found}
        return {"default": found} if isinstance(found, str) else dict(found)

    @property
    def chat_identity(self) -> object:
        """What decides the ids of a conversation, beside `identity`."""
        templates = self.chat_templates
        source = "".join(templates.values())
        tokens = {key: value for key, value in sorted(self.config.items()) if key.endswith("_token") and key in source}
        return templates, tokens, str(self.chat_date or date.today()) if "strftime_now" in source else None

    @property
    def identity(self) -> str:
        """A hash of all that decides the ids of a document, its start and end included."""
        rules = self.start, self.end_of_document, bool(self.config.get("split_special_tokens")), self.definition
        return hashlib.sha256(json.dumps(rules).encode()).hexdigest()[:32]

    @property
    def label(self) -> str:
        """The name to record in files that may be shared, which gives away no folder of this machine."""
        return Path(self.name).name if Path(self.name).is_absolute() else self.name

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two tokenizers whose ids mean the same, whatever their names and however they were saved."""
        return hashlib.sha256(json.dumps(self.vocabulary(), sort_keys=True).encode()).hexdigest()[:16]

    def exported(self, *, imported: bool = False) -> tuple[str, dict[str, Any]]:
        """The definition and config with which Transformers gives a prompt the ids that `generate` gives it.

        If it came with an `imported` model, it keeps any tokens that it puts after a text.
        """
        return self.definition, self.config

    def save(self, folder: Path) -> None:
        """Write the files from which `load_tokenizer(folder)` gives this tokenizer, with its name and its start."""
        config = GENERIC_CONFIG | self.config | {LABEL: self.label, STARTS: bool(self.start)}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / DEFINITION).write_text(self.definition, encoding="utf-8")
        (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
