"""A trained model in memory, which continues text."""

import math
import random
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from turnout.base.errors import UserError
from turnout.checkpoints.huggingface.carried import end_tokens
from turnout.checkpoints.pretrained import tokenizer_for, was_imported
from turnout.commands.network import load_network
from turnout.commands.opening import Opened
from turnout.contracts.callback import Pair, Report, Score
from turnout.contracts.conversation import Message
from turnout.contracts.tokenizer import Tokenizer
from turnout.data.chat.prompts import Prompter
from turnout.model.generation import batching, scoring
from turnout.model.generation.decoding import Decoder, choose_decoder, round_length, takes_cache
from turnout.model.generation.module import CausalLM
from turnout.model.generation.sampling import MAX_ANSWER_TOKENS, MAX_TOKENS, Sampler

Prompt = str | Sequence[Message]
APPLICABLE = ("data.start_token",)
"""The keys that an override may set, beyond the usual."""
_KEPT_OF_FULL_WINDOW = 0.75
"""Dropping old tokens moves all the others, which empties the cache. So many go at once, and seldom."""


class LanguageModel:
    """A run or a Hugging Face model, loaded once for any number of prompts."""

    def __init__(self, opened: Opened) -> None:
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
            self._cached = takes_cache(self._network, self.window)
        self._make_decoder = choose_decoder(self._network, cached=self._cached)
        self._idle: list[Decoder] = []
        known = list(self._tokenizer.vocabulary().values()) if self._tokenizer else range(self.shape.vocab_size)
        unknown = np.setdiff1d(np.arange(self.shape.vocab_size), known, assume_unique=True)
        self._unknown = torch.as_tensor(unknown, device=opened.device.torch)

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise UserError("The model records no tokenizer. Name the one that made its data: data.tokenizer=NAME.")
        return self._tokenizer

    @cached_property
    def module(self) -> nn.Module:
        """Maps (batch, length) ids to (batch, length, vocab_size) logits. Its parameters start out frozen."""
        # Hooks may come and go from now on, which a replayed token would not notice.
        self._make_decoder, self._idle = choose_decoder(self._network, cached=self._cached, replayed=False), []
        return CausalLM(self._network)

    def generate(self, prompt: Prompt = "", **options: Any) -> str:
        """The text that follows the prompt. The options are those of `stream`."""
        return "".join(self.stream(prompt, **options))

    def stream(
        self,
        prompt: Prompt = "",
        *,
        chat: bool = False,
        chat_variables: Mapping[str, Any] | None = None,
        ignore_eos: bool = False,
        **options: Any,
    ) -> Iterator[str]:
        """That text as it is made, up to an end token. The other options are those of `sample`.

        A list of messages, or with `chat` one message of the user's, goes through the chat template and is answered.
        `chat_variables` are what else the template is given, such as `tools`.
        """
        context, ends, length = self._request(prompt, chat, chat_variables)
        ids = self.sample(context, **{"max_tokens": length, **options})
        return self.tokenizer.decode_stream(ids if ignore_eos else takewhile(lambda x: x not in ends, ids), context)

    def generate_all(
        self,
        prompts: Sequence[Prompt],
        *,
        chat: bool = False,
        chat_variables: Mapping[str, Any] | None = None,
        ignore_eos: bool = False,
        **options: Any,
    ) -> list[str]:
        """As `generate` for each prompt. They run in batches, which is several times as fast."""
        if isinstance(prompts, str):
            raise UserError("generate_all takes a list of prompts. Use generate for one.")
        if not (requests := [self._request(prompt, chat, chat_variables) for prompt in prompts]):
            return []
        contexts, ends, lengths = zip(*requests, strict=True)
        stops = frozenset() if ignore_eos else frozenset().union(*ends)
        made = self.sample_all(contexts, end_tokens=stops, **{"max_tokens": max(lengths), **options})
        kept = (takewhile(lambda token: token not in stops, ids) for ids in made)
        return ["".join(self.tokenizer.decode_stream(*pair)) for pair in zip(kept, contexts, strict=True)]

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

    def score(self, pairs: Sequence[Pair], report: Report = lambda done: None) -> list[Score]:
        """The `Score` of each (context, continuation) pair of ids. What they share is computed once.

        Where a pair does not fit the window, the start of its context goes.
        """
        for context, continuation in pairs:
            self._check(context)
            self._check([*context[-1:], *continuation])
        pieces = [list(scoring.within_window(pair, self.window)) for pair in pairs]
        flat = [piece for own in pieces for piece in own]
        scored = iter(
            scoring.score(self._network, flat, lambda done: report(done * len(pairs) // len(flat)), cached=self._cached)
        )
        parts = (list(islice(scored, len(own))) for own in pieces)
        return [Score(math.fsum(x.log_probability for x in own), all(x.greedy for x in own)) for own in parts]

    def sample_all(
        self,
        prompts: Sequence[Sequence[int]],
        ended: Callable[[list[int]], bool] = lambda ids: False,
        report: Report = lambda done: None,
        *,
        max_tokens: int = MAX_TOKENS,
        seed: int | None = None,
        end_tokens: Collection[int] | None = None,
        **sampling: Any,
    ) -> list[list[int]]:
        """The ids that follow each prompt, made in batches, through an end token or until `ended` says so."""
        sampler, chance = Sampler(**sampling), random.Random(seed)

        def over(ids: list[int]) -> bool:
            return ids[-1] in (self.end_tokens if end_tokens is None else end_tokens) or ended(ids)

        def pick(logits: Tensor) -> list[int]:
            return sampler.pick_each(logits.index_fill_(1, self._unknown, -torch.inf), chance)

        made: dict[int, list[int]] = {}
        batched = [n for n, ids in enumerate(prompts) if self._cached and 0 < max_tokens <= self.window - len(ids)]
        for prompt in prompts:
            self._check(prompt)
        short = [prompts[number] for number in batched]
        with torch.inference_mode():
            for place, ids in batching.continue_all(self._network, short, max_tokens, pick, over):
                made[batched[place]] = ids
                report(len(made))
        for number in sorted(set(range(len(prompts))) - made.keys()):
            made[number] = ids = []
            for token in self.sample(prompts[number], max_tokens=max_tokens, seed=chance.getrandbits(64), **sampling):
                ids.append(token)
                if over(ids):
                    break
            report(len(made))
        return [made[number] for number in range(len(prompts))]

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

    @cached_property
    def _prompter(self) -> Prompter:
        return Prompter(self.tokenizer)

    def _request(
        self, prompt: Prompt, chat: bool, variables: Mapping[str, Any] | None
    ) -> tuple[list[int], frozenset[int], int]:
        """A prompt's ids, those that end what follows it, and the usual limit of that."""
        if isinstance(prompt, str) and not chat:
            return self._encode(prompt, self._start), self.end_tokens, MAX_TOKENS
        ids = self._encode(self._prompter.prompt(prompt, **variables or {}), [])
        return ids, self.end_tokens.union(self._prompter.end_tokens), MAX_ANSWER_TOKENS

    def _encode(self, prompt: str, start: list[int]) -> list[int]:
        tokenizer = self.tokenizer
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise UserError("The prompt is not valid UTF-8. Check the encoding of the terminal or the file.") from None
        ids = tokenizer.encode(prompt)
        if ids[: len(start)] != start:  # The prompt may have the start token written out.
            ids = start + ids
        return ids or (tokenizer.encode("\n") if tokenizer.end_of_document is None else [tokenizer.end_of_document])

    def _check(self, ids: Sequence[int]) -> None:
        if not len(ids):
            raise UserError("The prompt has no tokens. Give some text to continue.")
        if outside := [token for token in ids if not 0 <= token < self.shape.vocab_size]:
            raise UserError(
                f"The prompt has the id {outside[0]:,}, and the model has {self.shape.vocab_size:,}. "
                "Check that the tokenizer is the one that it was trained with."
            )
