"""The `tokenizers` library, with one interface for version 1.0 and for the 0.23 that Transformers requires."""

__lazy_modules__ = ["tokenizers"]

import json
from array import array
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray


class Library:
    """A parsed tokenizer.json, ready to run. It raises `ValueError` for a definition or a text that it cannot take."""

    def __init__(self, parts: dict[str, Any], *, split_special_tokens: bool = False) -> None:
        # These are settings for fine-tuning inputs. On a corpus they would lose text, add tokens, or vary by run.
        model = {key: value for key, value in parts["model"].items() if key != "dropout"}
        definition = json.dumps(parts | {"truncation": None, "padding": None, "model": model})
        try:
            parsed: Any = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # Version 0.23 raises nothing narrower.
            raise ValueError(error) from error
        self._compiled = hasattr(parsed, "compile")  # In 1.0, only a compiled tokenizer encodes.
        self._backend = parsed.compile() if self._compiled else parsed
        if self._compiled:
            self._encode = partial(self._backend.encode_batch, encode_special_tokens=split_special_tokens)
        else:
            self._backend.encode_special_tokens = split_special_tokens
            self._encode = partial(self._backend.encode_batch_fast)

    def vocabulary(self) -> dict[str, int]:
        return dict(self._backend.get_vocab(with_added_tokens=True))

    def encode(self, text: str, *, framed: bool = False) -> list[int]:
        """With `framed`, the post-processor adds its special tokens."""
        ids: list[int] = self._encodings([text], framed)[0].ids
        return ids

    def encode_batch(self, texts: Sequence[str], dtype: np.dtype[Any]) -> tuple[NDArray[np.integer], list[int]]:
        """The texts' ids end to end, and how many each has."""
        encodings = self._encodings(texts, False)
        if self._compiled and encodings:
            rows = [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
            return np.concatenate(rows, dtype=dtype, casting="unsafe"), list(map(len, rows))
        ids = array("I")  # It takes a list in half the time that NumPy does.
        for encoding in encodings:
            ids.fromlist(encoding.ids)
        return np.asarray(ids, dtype), list(map(len, encodings))

    def decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))

    def _encodings(self, texts: Sequence[str], framed: bool) -> Any:
        try:
            return self._encode(texts, add_special_tokens=framed)
        except Exception as error:
            raise ValueError(error) from error
