"""Tokenize each distinct word once.

Most byte-level tokenizers start a new token wherever a space follows a visible character, and look no further
across that place. A text's tokens are then exactly those of its words, end to end, and looking a word up is
about ten times as fast as tokenizing it.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np

from turnout.contracts.source import Ids
from turnout.data.tokenizer import Tokenizer

_LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_QWEN_2 = _LLAMA_3.replace("{1,3}", "")
_GENERATION_WORDS, _GENERATION_CHARACTERS = 2**18, 2**23
_JOINED = 256
_WORTHWHILE_MISSES = 0.6
"""Where more of the text than this is new words, as in scripts without spaces, the tokenizer alone is faster."""
_BATCHES_BETWEEN_TRIES = 31


def word_pattern(tokenizer: Tokenizer) -> re.Pattern[str] | None:
    """What cuts text into words that this tokenizer encodes independently, if its definition proves that it does."""
    definition = json.loads(tokenizer.definition)
    if definition.get("normalizer") not in (None, {"type": "NFC"}):
        return None
    added = definition.get("added_tokens", ())
    if any(token["lstrip"] or token["rstrip"] or re.search(r"\s", token["content"]) for token in added):
        return None
    if not (cuts := _characters_that_start_a_token(definition.get("pre_tokenizer") or {})):
        return None
    # A word is white space and visible characters in turn, up to the next such place.
    return re.compile(rf"\s*+\S++(?:[^\S{cuts}]\s*+\S*+)*+|\s+")


def _characters_that_start_a_token(pre_tokenizer: dict[str, Any]) -> str:
    """Those that always do after a visible character."""
    match pre_tokenizer.get("pretokenizers", [pre_tokenizer]):
        case [*before, {"type": "ByteLevel", "add_prefix_space": False} as last]:
            match before, last.get("use_regex", True):
                case [] | [{"type": "Digits"}], True:
                    return " \n"
                case [{"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}], False:
                    # These keep line breaks with the punctuation before them.
                    return " " if regex in (_LLAMA_3, _QWEN_2) else ""
    return ""


class WordCache:
    """`Tokenizer.encode_batch` through a bounded memory of recent words."""

    def __init__(self, tokenizer: Tokenizer, pattern: re.Pattern[str]) -> None:
        self._tokenizer, self._pattern = tokenizer, pattern
        self._recent: dict[str, bytes] = {}
        self._older: dict[str, bytes] = {}
        self._characters = self._pause = 0
        vocabulary = tokenizer.vocabulary()
        self._lengths = np.zeros(tokenizer.vocab_size, np.int64)
        self._lengths[list(vocabulary.values())] = list(map(len, vocabulary))

    def encode_batch(self, texts: Sequence[str]) -> Iterator[Ids]:
        if self._pause:
            self._pause -= 1
            return self._tokenizer.encode_batch(texts)
        if len(self._recent) > _GENERATION_WORDS or self._characters > _GENERATION_CHARACTERS:
            self._recent, self._older, self._characters = {}, self._recent, 0
        words = [self._pattern.findall(text) for text in texts]
        warm = bool(self._recent or self._older)
        if self._learn(set(chain.from_iterable(words))) > _WORTHWHILE_MISSES * sum(map(len, texts)) and warm:
            self._pause = _BATCHES_BETWEEN_TRIES
        return iter([np.frombuffer(b"".join(map(self._recent.__getitem__, some)), np.uint32) for some in words])

    def _learn(self, words: set[str]) -> int:
        """Bring these words into the recent ones, and return how many characters had to be tokenized."""
        absent = words.difference(self._recent)
        self._characters += sum(map(len, absent))
        new = list(absent.difference(self._older))
        self._recent.update((word, self._older[word]) for word in absent.difference(new))
        joinable = [word for word in new if word[0] == " " and word.isascii() and not word[-1].isspace()]
        self._recent.update(self._encode_joined(joinable))
        rest = [word for word in new if word not in self._recent]
        self._recent.update(zip(rest, (ids.tobytes() for ids in self._tokenizer.encode_batch(rest)), strict=True))
        return sum(map(len, new))

    def _encode_joined(self, words: list[str]) -> Iterable[tuple[str, bytes]]:
        """Tokenize words as running text, which is twice as fast, and part the tokens again by their lengths."""
        if not words:
            return ()
        texts = ["".join(words[first : first + _JOINED]) for first in range(0, len(words), _JOINED)]
        ids = np.concatenate(list(self._tokenizer.encode_batch(texts)))
        token_ends, word_ends = np.cumsum(self._lengths[ids]), np.cumsum(list(map(len, words)))
        last_tokens = token_ends.searchsorted(word_ends)
        # A vocabulary that lacks some byte does not spell the text out.
        if last_tokens[-1] != len(ids) - 1 or not np.array_equal(token_ends[last_tokens], word_ends):
            return ()
        data, stops = ids.tobytes(), ((last_tokens + 1) * ids.itemsize).tolist()
        return zip(words, (data[start:stop] for start, stop in pairwise([0, *stops])), strict=True)
