"""A model as lm-evaluation-harness asks for one. It treats text as the harness's Transformers back end does."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from turnout.base.errors import UserError
from turnout.contracts.callback import Pair, Report, Score, TextModel

Watch = Callable[[str, int], AbstractContextManager[Report]]
"""From a description of some work, and its number of requests, to what hears its progress."""
Share = Callable[[Callable[[list[Any]], list[Any]], list[Any]], list[Any]]
"""Applies a function from requests to their answers, to all of them or to a part on each rank."""
_SAMPLING = ("temperature", "top_k", "top_p")
_SEED = 1234


class Backend(TemplateLM):  # type: ignore[misc]
    def __init__(self, model: TextModel, watch: Watch, share: Share) -> None:
        super().__init__()
        self._model, self._tokenizer, self._watch, self._share = model, model.tokenizer, watch, share
        definition, config = self._tokenizer.exported()
        added = json.loads(definition).get("added_tokens", ())
        self._special = {token["id"] for token in added if token["special"]}
        ids = self._tokenizer.vocabulary() | {token["content"]: token["id"] for token in added}
        start, end = (ids.get(config.get(key, "")) for key in ("bos_token", "eos_token"))
        self._end = self._tokenizer.encode("\n")[-1] if end is None else end
        self._prefix = self._end if start is None else start
        self._prefix_text = self._tokenizer.decode([self._prefix])
        self._end_text = "" if end is None else self._tokenizer.decode([end])
        self._encode = lru_cache(16)(self._tokenizer.encode)  # A question is encoded again for each of its choices.

    @property
    def eot_token_id(self) -> int:
        return self._end

    @property
    def prefix_token_id(self) -> int:
        return self._prefix

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        starts = add_special_tokens is not False and not string.startswith(self._prefix_text)
        return [*(self._tokenizer.start if starts else ()), *self._encode(string)]

    def loglikelihood(self, requests: Sequence[Any]) -> list[Score]:
        scores: list[Score] = super().loglikelihood(requests, disable_tqdm=True)
        return scores

    def _loglikelihood_tokens(self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any) -> list[Score]:
        pairs = [(context or [self._prefix], continuation) for _, context, continuation in requests]
        return self._share(self._score, pairs)

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        texts: list[list[Any]] = [
            [
                (None, *make_disjoint_window(window))
                for window in get_rolling_token_windows(self.tok_encode(text), self._prefix, self._model.window, 1)
            ]
            for (text,) in (request.args for request in requests)
        ]
        scores = iter(self._loglikelihood_tokens([window for windows in texts for window in windows]))
        return [sum(next(scores).log_probability for _ in windows) for windows in texts]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        alike, texts = defaultdict(list), dict[int, str]()
        for number, request in enumerate(requests):
            alike[json.dumps(request.args[1], sort_keys=True)].append(number)
        for numbers in alike.values():
            prompts = [self.tok_encode(requests[number].args[0]) or [self._prefix] for number in numbers]
            generate = partial(self._generate, requests[numbers[0]].task_name, requests[numbers[0]].args[1])
            texts |= dict(zip(numbers, self._share(generate, prompts), strict=True))
        return [texts[number] for number in range(len(requests))]

    def _score(self, pairs: list[Pair]) -> list[Score]:
        with self._watch("Scoring", len(pairs)) as report:
            return self._model.score(pairs, report)

    def _generate(self, task: str, given: dict[str, Any], prompts: list[list[int]]) -> list[str]:
        options = dict(normalize_gen_kwargs(given))
        stops = [stop for stop in (*options.pop("until"), self._end_text) if stop]
        count, sampled = options.pop("max_gen_toks"), options.pop("do_sample")
        sampling = {key: options.pop(key) for key in _SAMPLING if key in options}
        if unknown := [key for key, value in options.items() if (key, value) != ("num_beams", 1)]:
            raise UserError(f"The task {task} generates with {unknown[0]}. Remove that, or run lm_eval on an export.")
        if (room := self._model.window - count) > 0:
            prompts = [prompt[-room:] for prompt in prompts]
        tail = 2 + max((len(stop.encode()) for stop in stops), default=0)

        def ended(ids: list[int]) -> bool:
            text = self._tokenizer.decode(ids[-tail:])
            return any(stop in text for stop in stops)

        sampling = {"seed": _SEED, **sampling} if sampled else {"temperature": 0}
        with self._watch("Generating", len(prompts)) as report:
            made = self._model.sample_all(prompts, ended, report, max_tokens=count, **sampling)
        texts = (self._tokenizer.decode(token for token in ids if token not in self._special) for ids in made)
        return [postprocess_generated_text(text, stops, None) for text in texts]
