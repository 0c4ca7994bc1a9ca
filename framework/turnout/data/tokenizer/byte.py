"""The tokenizer `bytes`."""

import codecs
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from turnout.contracts.tokenizer import Tokenizer
from turnout.data.tokenizer.settings import added_token

_NUL = "\0"


class ByteTokenizer(Tokenizer):
    """Each byte of UTF-8 is its own id."""

    name = "bytes"
    vocab_size = 256
    context_free = True

    def __init__(self) -> None:
        self.definition, self.config = _definition(self.vocabulary(), []), {}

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

    def exported(self, *, imported: bool = False) -> tuple[str, dict[str, Any]]:
        """With NUL as its end token, since tools built on Transformers need one and text has no use for that byte.

        Transformers looks for an end token in the raw text, so it is spelled as itself, and not as U+0100.
        """
        vocabulary = {token if byte else _NUL: byte for token, byte in self.vocabulary().items()}
        return _definition(vocabulary, [added_token(_NUL) | {"id": 0}]), self.config | {"eos_token": _NUL}


def _definition(vocabulary: dict[str, int], added: list[dict[str, Any]]) -> str:
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    parts = {"version": "1.0", "added_tokens": added, "pre_tokenizer": level, "decoder": level, "model": model}
    return json.dumps(parts)
