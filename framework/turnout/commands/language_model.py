"""A trained model in memory, which continues text."""

import random
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from turnout.base.errors import UserError
from turnout.base.hardware import World
from turnout.checkpoints.huggingface.carried import end_tokens
from turnout.checkpoints.pretrained import tokenizer_for, was_imported
from turnout.commands.network import load_network
from turnout.commands.opening import open_model
from turnout.contracts.tokenizer import Tokenizer
from turnout.model.generation.decoding import Decoder, choose_decoder, round_length
from turnout.model.generation.sampling import MAX_TOKENS, Sampler

_KEPT_OF_FULL_WINDOW = 0.75
"""Dropping old tokens moves all the others, which empties the cache. So many go at once, and seldom."""


class LanguageModel:
    """A run or a Hugging Face model, loaded once for any number of prompts."""

    def __init__(self, reference: str, overrides: Sequence[str] = ()) -> None:
        opened = open_model(reference, overrides, ("data.start_token",), World())
        settings, self.shape = opened.recipe.settings, opened.shape
        self._tokenizer = tokenizer_for(opened.model, settings.data.tokenizer)
        if self._tokenizer is not None and settings.data.start_token != "auto":
            self._tokenizer = self._tokenizer.with_start(settings.data.start_token)
        self._start = list(self._tokenizer.start) if self._tokenizer else []
        self.end_tokens = frozenset(end_tokens(opened.model.carried, self._tokenizer))
        """The ids at which `generate` and `stream` stop."""
        self._network = load_network(opened)
        static = opened.recipe.block.options.is_static

        longer = was_imported(opened.state) and static and "seq_len" not in settings.model.model_fields_set
        self.window = max(self.shape.seq_len, self.shape.max_positions if longer else 0)
        """The most tokens that the model sees at once: as many as it was trained on, unless `model.seq_len` is set."""

        with torch.inference_mode():
            self._make_decoder = choose_decoder(self._network, self.window)
        self._idle: list[Decoder] = []
        known = list(self._tokenizer.vocabulary().values()) if self._tokenizer else range(self.shape.vocab_size)
        unknown = np.setdiff1d(np.arange(self.shape.vocab_size), known, assume_unique=True)
        self._unknown = torch.as_tensor(unknown, device=opened.device.torch)

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise UserError("The model records no tokenizer. Name the one that made its data: data.tokenizer=NAME.")
        return self._tokenizer

    def generate(self, prompt: str = "", **options: Any) -> str:
        """The text that follows the prompt. The options are those of `stream`."""
        return "".join(self.stream(prompt, **options))

    def stream(self, prompt: str = "", *, ignore_eos: bool = False, **options: Any) -> Iterator[str]:
        """That text as it is made, up to an end token. The other options are those of `sample`."""
        tokenizer, context = self.tokenizer, self._encode(prompt)
        ids = self.sample(context, **options)
        if not ignore_eos:
            ids = takewhile(lambda token: token not in self.end_tokens, ids)
        return tokenizer.decode_stream(ids, after=context)

    def sample(
        self,
        ids: Sequence[int],
        *,
        max_tokens: int = MAX_TOKENS,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> Iterator[int]:
        """The `max_tokens` ids that follow these. Without a seed, each call gives others."""
        sampler = Sampler(temperature, top_k, top_p)
        if max_tokens < 0:
            raise UserError(f"max-tokens is {max_tokens}. Give 0 or more.")
        self._check(ids)
        if len(ids) > self.window:
            warnings.warn(f"The prompt has {len(ids):,} tokens. The model sees the last {self.window:,}.", stacklevel=2)
        return self._sample(self._latest(list(ids), self.window), max_tokens, sampler, random.Random(seed))

    @torch.no_grad()
    def logits(self, ids: Sequence[int]) -> Tensor:
        """(len(ids), vocab_size) in fp32: each row scores the token after that one."""
        self._check(ids)
        if len(ids) > self.window:
            raise UserError(f"The model sees {self.window:,} tokens at once, not {len(ids):,}. Give fewer.")
        return self._network.logits(self._network.hidden_of_all(ids))

    def _sample(self, context: list[int], count: int, sampler: Sampler, chance: random.Random) -> Iterator[int]:
        decoder, seen = self._take_decoder(min(round_length(len(context) + count), self.window)), 0
        try:
            for _ in range(count):
                if len(context) > self.window:
                    context, seen = self._latest(context, max(1, int(self.window * _KEPT_OF_FULL_WINDOW))), 0
                # The mode ends before each yield, or it would reach into the caller's code.
                with torch.inference_mode():
                    logits = decoder.next_logits(context, seen)
                    token = sampler.pick(logits.index_fill_(0, self._unknown, -torch.inf), chance)
                seen = len(context)
                context.append(token)
                yield token
        finally:
            self._idle = [decoder]

    def _latest(self, ids: list[int], count: int) -> list[int]:
        """The last `count` ids, where a start token keeps its place at the front: a model relies on seeing it."""
        start = self._start if ids[: len(self._start)] == self._start and len(self._start) < count else []
        return ids if len(ids) <= count else start + ids[len(start) - count :]

    def _take_decoder(self, capacity: int) -> Decoder:
        """The last sample's decoder, with its recordings, if that sample is over and had room enough."""
        with suppress(IndexError):
            if (decoder := self._idle.pop()).capacity >= capacity:
                return decoder
        return self._make_decoder(capacity)

    def _encode(self, prompt: str) -> list[int]:
        tokenizer = self.tokenizer
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise UserError("The prompt is not valid UTF-8. Check the encoding of the terminal or the file.") from None
        ids = tokenizer.encode(prompt)
        if ids[: len(self._start)] != self._start:  # A chat template writes the start token out.
            ids = self._start + ids
        return ids or (tokenizer.encode("\n") if tokenizer.end_of_document is None else [tokenizer.end_of_document])

    def _check(self, ids: Sequence[int]) -> None:
        if not len(ids):
            raise UserError("The prompt has no tokens. Give some text to continue.")
        if outside := [token for token in ids if not 0 <= token < self.shape.vocab_size]:
            raise UserError(
                f"The prompt has the id {outside[0]:,}, and the model has {self.shape.vocab_size:,}. "
                "Check that the tokenizer is the one that it was trained with."
            )
