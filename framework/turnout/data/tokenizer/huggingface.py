"""A tokenizer.json, run by the `tokenizers` library."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from turnout.base.errors import UserError
from turnout.contracts.tokenizer import Tokenizer
from turnout.data.tokenizer.downgrade import template
from turnout.data.tokenizer.library import Library

_AT_SPACES = ("Metaspace", "ByteLevel", "Whitespace", "WhitespaceSplit", "BertPreTokenizer")
"""The pre-tokenizers that begin a word at each space, unless an option turns that off."""


class HuggingFaceTokenizer(Tokenizer):
    """`config` names the special tokens, and the definition must already hold them."""

    def __init__(self, name: str, definition: str, config: dict[str, Any]) -> None:
        self.name, self.definition, self.config = name, definition, config
        parts = json.loads(definition)
        self._library = Library(parts, split_special_tokens=bool(config.get("split_special_tokens")))
        self._byte_level = '"ByteLevel"' in json.dumps([parts.get("decoder"), parts.get("pre_tokenizer")])
        self.added_tokens = frozenset(token["content"] for token in parts.get("added_tokens", ()))
        ids = self.vocabulary()
        self.vocab_size = max(ids.values(), default=0) + 1
        self.own_start, self._suffix = self._find_frame(ids)
        self.start = self.own_start
        self.start_id = self.start[0] if self.start else ids.get(config.get("bos_token", ""))
        self.end_of_document = ids.get(config.get("eos_token", ""))
        if isinstance(parts["model"]["vocab"], list):
            # Unigram breaks ties by the rounding of a score that it sums from the start of the word.
            self.separators = self._word_separators(parts.get("pre_tokenizer") or {})

    def _word_separators(self, splitter: dict[str, Any]) -> str:
        steps = splitter.get("pretokenizers", [splitter])
        if not any(step.get("type") in _AT_SPACES and step.get("split", step.get("use_regex", True)) for step in steps):
            return ""
        with suppress(ValueError):
            if self._library.encode("a\na") == self._library.encode("a a"):
                return " \n"
        return " "

    def _find_frame(self, vocabulary: Iterable[str]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """What the post-processor puts before and after the ids of some text that the vocabulary can spell."""
        for text in ("a", *islice(sorted(vocabulary, key=len), 100)):
            with suppress(ValueError):
                plain, framed = self._library.encode(text), self._library.encode(text, framed=True)
                places = [at for at in range(len(framed)) if framed[at : at + len(plain)] == plain]
                if plain and len(places) == 1:
                    return tuple(framed[: places[0]]), tuple(framed[places[0] + len(plain) :])
        return (), ()

    def vocabulary(self) -> dict[str, int]:
        return self._library.vocabulary()

    def encode(self, text: str) -> list[int]:
        try:
            return self._library.encode(text)
        except ValueError as error:
            raise self._cannot_encode(error) from error

    def encode_batch(self, texts: Sequence[str]) -> tuple[NDArray[np.integer], list[int]]:
        try:
            return self._library.encode_batch(texts, np.min_scalar_type(self.vocab_size - 1))
        except ValueError as error:
            raise self._cannot_encode(error) from error

    def _cannot_encode(self, error: ValueError) -> UserError:
        return UserError(f"The tokenizer {self.name} cannot encode this text: {error}.")

    def decode(self, ids: Iterable[int]) -> str:
        return self._library.decode(list(ids))

    def decode_stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        # A token's text depends on the one before it, and a character may take several tokens.
        shown, pending = list(after), []
        for token in ids:
            pending.append(token)
            text = self._continuation(shown, pending)
            if text and not text.endswith("\ufffd"):
                yield text
                shown, pending = pending, []
        if text := self._continuation(shown, pending):
            yield text

    def _continuation(self, before: list[int], ids: list[int]) -> str:
        return self.decode(before + ids)[len(self.decode(before)) :]

    def token_bytes(self) -> NDArray[np.int64]:
        sizes = np.zeros(self.vocab_size, np.int64)
        for token, index in self.vocabulary().items():
            if token in self.added_tokens:
                sizes[index] = len(token.encode())
            elif self._byte_level:
                sizes[index] = len(token)
            elif re.fullmatch("<0x[0-9A-F]{2}>", token):
                sizes[index] = 1
            else:
                sizes[index] = len(self._continuation([index], [index]).encode())
        return sizes

    def exported(self, *, imported: bool = False) -> tuple[str, dict[str, Any]]:
        parts, config = json.loads(self.definition), dict(self.config)
        if "model_input_names" in config:
            config["model_input_names"] = [name for name in config["model_input_names"] if name != "token_type_ids"]
        if (splitter := parts.get("pre_tokenizer") or {}).get("type") == "ByteLevel":
            # Transformers 4 writes the config's value over the definition's.
            config["add_prefix_space"] = splitter.get("add_prefix_space", True)
        if self.own_start or "add_bos_token" in config:
            config["add_bos_token"] = bool(self.start)  # Conversion to GGUF reads it.
        if self.start == self.own_start and (imported or not self._suffix):
            return self.definition, config
        # An end token after a prompt would tell the model to begin another document.
        config.pop("add_eos_token", None)
        start: dict[str, Any] = {"ids": self.start}
        first, second = ([start, {"seq": text}] for text in "AB")
        framing = template(first, first + second, self.vocabulary()) if self.start else None
        return json.dumps(parts | {"post_processor": framing}, ensure_ascii=False), config
