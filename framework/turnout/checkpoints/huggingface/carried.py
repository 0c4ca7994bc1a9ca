"""The settings of an imported model that training has no use for. They are carried along, and go out as they came."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from turnout.base.hub import CONFIG, Repository
from turnout.contracts.tokenizer import Tokenizer

GENERATION, SENTENCEPIECE = "generation_config.json", "tokenizer.model"
"""Conversion to GGUF reads the second."""

Carried = Mapping[str, bytes]
_END = "eos_token_id"


def collect(repository: Repository) -> dict[str, bytes]:
    repository.read_json(GENERATION)  # A damaged file is refused now, and not after the training.
    files = {name: repository.read_bytes(name) for name in (CONFIG, GENERATION, SENTENCEPIECE)}
    return {name: content for name, content in files.items() if content is not None}


def settings(carried: Carried, file: str) -> dict[str, Any]:
    """What a carried JSON file holds. It is empty if the model came without that file."""
    return dict(json.loads(carried.get(file, b"{}")))


def end_tokens(carried: Carried, tokenizer: Tokenizer | None) -> list[int]:
    """Every id at which the model stops: those that it came with, and the one that ends its documents."""
    own = [settings(carried, file).get(_END) for file in (GENERATION, CONFIG)]
    listed = [*own, tokenizer.end_of_document if tokenizer else None]
    return list(dict.fromkeys(token for tokens in listed for token in _as_list(tokens)))


def with_special_ids(config: dict[str, Any], ids: Mapping[str, int | None]) -> dict[str, Any]:
    """A `config.json` that names the tokenizer's special ids, where it had none, and its end token in any case.

    A missing token is null, or Transformers would take its architecture's usual id for it.
    """
    config = {key: ids[key] for key in ("bos_token_id", _END)} | config
    ends, end = config[_END], ids[_END]
    if end is not None and end not in _as_list(ends):
        config[_END] = [*ends, end] if isinstance(ends, list) else end
    return config


def generation_config(
    carried: Carried, ids: Mapping[str, int | None], unused: range, stops: Sequence[int]
) -> dict[str, Any]:
    """`unused` are the model's rows beyond the tokenizer's ids."""
    if GENERATION in carried:
        config = settings(carried, GENERATION)
    else:
        config = dict(ids) | {key: value for key, value in settings(carried, CONFIG).items() if key in ids}
    for end in (ids[_END], *stops):
        if end is not None and end not in (ends := _as_list(config.get(_END))):
            config[_END] = [*ends, end] if ends else end
    # An earlier export's list ends at the last row, and some of its ids may have become tokens since.
    suppressed = config.get("suppress_tokens")
    if not carried or (
        suppressed and suppressed == list(range(suppressed[0], settings(carried, CONFIG)["vocab_size"]))
    ):
        config.pop("suppress_tokens", None)
        config |= {"suppress_tokens": list(unused)} if unused else {}
    return config


def _as_list(tokens: Any) -> list[int]:
    return [token for token in (tokens if isinstance(tokens, list) else [tokens]) if isinstance(token, int)]
