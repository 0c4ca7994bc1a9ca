"""Tokenizers: `bytes`, or any from Hugging Face. Both are saved in the files that Transformers reads."""

from __future__ import annotations

__lazy_modules__ = ["tokenizers"]

import codecs
import json
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from turnout.base.errors import UserError
from turnout.base.hub import Repository
from turnout.base.storage import reading
from turnout.contracts.tokenizer import CONFIG, DEFINITION, LABEL, STARTS, Tokenizer

BYTES = "bytes"

_CHAT_TEMPLATE = "chat_template.jinja"
_KEPT_CONFIG = ("bos_token", "eos_token", "unk_token", "pad_token", "chat_template")
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]")
"""For a tokenizer that comes without an `eos_token`, as GPT-2's does."""


class ByteTokenizer(Tokenizer):
    """Each byte of UTF-8 is its own id."""

    name = BYTES
    vocab_size = 256
    context_free = True

    def __init__(self) -> None:
        level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        model = {"type": "BPE", "vocab": self.vocabulary(), "merges": []}
        parts = {"version": "1.0", "added_tokens": [], "pre_tokenizer": level, "decoder": level, "model": model}
        self.definition, self.config = json.dumps(parts), {}

    def vocabulary(self) -> dict[str, int]:
        # Byte-level vocabularies write a visible byte as its Latin-1 character, and number the rest from U+0100.
        hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
        return {chr(256 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}

    def encode_batch(self, texts: Sequence[str]) -> tuple[NDArray[np.integer], list[int]]:
        encoded = list(map(str.encode, texts))
        return np.frombuffer(b"".join(encoded), np.uint8), list(map(len, encoded))

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self.decode_stream(ids))

    def decode_stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        return codecs.iterdecode((bytes([byte]) for byte in ids if byte < self.vocab_size), "utf-8", "replace")

    def token_bytes(self) -> NDArray[np.int64]:
        return np.ones(self.vocab_size, np.int64)


class HuggingFaceTokenizer(Tokenizer):
    """A tokenizer.json, run by the `tokenizers` library."""

    def __init__(self, name: str, definition: str, config: dict[str, Any]) -> None:
        self.name, self.definition = name, definition
        try:
            self._backend = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(error) from error
        # These are settings for fine-tuning inputs. On a corpus they would lose text, add tokens, or vary by run.
        self._backend.no_truncation()
        self._backend.no_padding()
        if getattr(self._backend.model, "dropout", None):
            self._backend.model.dropout = None
        self.vocab_size = max(self.vocabulary().values(), default=0) + 1
        with suppress(Exception):  # A vocabulary that cannot spell this has no use for prompts.
            framed = self._backend.encode("a")
            self.start = self.own_start = tuple(framed.ids[: framed.special_tokens_mask.index(0)])
        kept = {key: config[key] for key in _KEPT_CONFIG if config.get(key)}
        self.config = {key: value.get("content") if isinstance(value, dict) else value for key, value in kept.items()}
        for token in (str(self.config.pop("eos_token", "")), *_USUAL_ENDS):
            if token and (found := self._backend.token_to_id(token)) is not None:
                self.config["eos_token"], self.end_of_document = token, found
                break
        self.start_id = self.start[0] if self.start else self._backend.token_to_id(self.config.get("bos_token", ""))

    def vocabulary(self) -> dict[str, int]:
        return dict(self._backend.get_vocab(with_added_tokens=True))

    def encode_batch(self, texts: Sequence[str]) -> tuple[NDArray[np.integer], list[int]]:
        try:
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:
            raise UserError(f"The tokenizer {self.name} cannot encode this text: {error}.") from error
        ids = array("I")  # It takes a list in half the time that NumPy does.
        for encoding in encodings:
            ids.fromlist(encoding.ids)
        return np.asarray(ids), list(map(len, encodings))

    def decode(self, ids: Iterable[int]) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=False))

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
        byte_level = '"ByteLevel"' in json.dumps(json.loads(self.definition).get("decoder"))
        added = self._backend.get_added_tokens_decoder()
        sizes = np.zeros(self.vocab_size, np.int64)
        for token, index in self.vocabulary().items():
            if index in added:
                sizes[index] = 0 if added[index].special else len(token.encode())
            elif byte_level:
                sizes[index] = len(token)
            elif re.fullmatch("<0x[0-9A-F]{2}>", token):
                sizes[index] = 1
            else:
                sizes[index] = len(self._continuation([index], [index]).encode())
        return sizes


def load_tokenizer(reference: str | Path) -> Tokenizer:
    """`bytes`, a tokenizer.json, a folder that holds one, or a model on the Hugging Face Hub.

    A `Path` is never looked for on the Hub.
    """
    path = Path(reference).expanduser()
    if isinstance(reference, str) and reference.lower() == BYTES:
        return ByteTokenizer()
    local = isinstance(reference, Path) or reference.endswith(".json") or reference.startswith(("/", ".", "~"))
    if local and not path.exists():
        raise UserError(f"The tokenizer {reference} does not exist. Check the path.")
    files = Repository(str(path.parent if path.is_file() else path))
    if (file := path if path.is_file() else files.find(DEFINITION)) is None:
        raise UserError(f"{reference} has no {DEFINITION}. Transformers' AutoTokenizer.save_pretrained writes one.")
    definition = _read_text(file)
    if definition == ByteTokenizer().definition:
        return ByteTokenizer()
    config = files.read_json(CONFIG) or {}
    if template := files.find(_CHAT_TEMPLATE):
        config["chat_template"] = _read_text(template)
    called = config.get(LABEL) or (path.absolute() if path.exists() else reference)
    try:
        return _parse(str(called), definition, json.dumps(config)).with_start(config.get(STARTS, LABEL not in config))
    except ValueError as error:
        raise UserError(f"{file} is not a Hugging Face {DEFINITION}: {error}. Copy or save it again.") from error


def _read_text(path: Path) -> str:
    try:
        with reading(path):
            return path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Give a Hugging Face {DEFINITION}.") from error


@cache
def _parse(name: str, definition: str, config: str) -> Tokenizer:
    """Many prepared folders may hold the same tokenizer, and parsing a large one takes half a second."""
    return HuggingFaceTokenizer(name, definition, json.loads(config))
