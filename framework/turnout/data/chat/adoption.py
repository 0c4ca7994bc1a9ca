"""Giving a tokenizer a chat template from elsewhere, with the special tokens that the template writes."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from turnout.base.errors import UserError
from turnout.base.hub import Repository
from turnout.base.storage import any_path
from turnout.contracts.tokenizer import Tokenizer
from turnout.data.chat.template import ChatTemplate, Rejected
from turnout.data.tokenizer import load_tokenizer
from turnout.data.tokenizer.huggingface import HuggingFaceTokenizer
from turnout.data.tokenizer.settings import added_token

_LOOKS_SPECIAL = re.compile(r"<[|\uff5c][\w\u2581-]+[|\uff5c]>|<(?:start|end)_of_\w+>")
_TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".txt")


def with_chat_template(tokenizer: Tokenizer, reference: str) -> Tokenizer:
    """`reference` is a Jinja file, or any tokenizer that has a template. No id that the tokenizer has is changed."""
    donor = None if (path := any_path(reference)).suffix in _TEMPLATE_SUFFIXES or _is_plain_file(path) else reference
    if donor is None:
        settings, candidates = {"chat_template": _read_template(path)}, None
    else:
        other = load_tokenizer(donor)
        if not other.chat_templates:
            raise UserError(f"{reference} has no chat template. Name a model that was tuned for chat, or a Jinja file.")
        used = "".join(other.chat_templates.values())
        roles = (
            key for key in other.config if key.endswith("_token") and key in used and not tokenizer.config.get(key)
        )
        settings = {key: other.config[key] for key in ("chat_template", *roles)}
        candidates = sorted(other.added_tokens, key=other.vocabulary().__getitem__)
    written = _written_by(_changed(tokenizer, settings, []))
    special = (
        _LOOKS_SPECIAL.findall(written) if candidates is None else [each for each in candidates if each in written]
    )
    new = [token for token in dict.fromkeys(special) if token.strip() and token not in tokenizer.added_tokens]
    return _changed(tokenizer, settings, new)


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and path.suffix != ".json"


def _read_template(path: Path) -> str:
    text = Repository(str(path.parent.resolve())).read_text(path.name) if path.is_file() else None
    if text is None:
        raise UserError(f"The chat template {path} does not exist. Check the path.")
    if "messages" not in text:
        raise UserError(f"{path} is no chat template, since it never reads `messages`. Check the path.")
    return text


def _written_by(tokenizer: Tokenizer) -> str:
    """The template's source and some of its output, since it may join a token from a role's name and brackets."""
    template, written = ChatTemplate(tokenizer), list(tokenizer.chat_templates.values())
    for roles in (("user", "assistant"), ("system", "user", "assistant")):
        with suppress(Rejected):
            written.append(template.render([{"role": role, "content": "a"} for role in roles], {}))
    return "\n".join(written)


def _changed(tokenizer: Tokenizer, settings: dict[str, Any], tokens: Iterable[str]) -> Tokenizer:
    if not (tokens := list(tokens)):
        return tokenizer.replaced(config=tokenizer.config | settings)
    parts, ids = json.loads(tokenizer.definition), tokenizer.vocabulary()
    free = iter(range(tokenizer.vocab_size, tokenizer.vocab_size + len(tokens)))
    added = [{"id": ids[token] if token in ids else next(free)} | added_token(token) for token in tokens]
    definition = json.dumps(parts | {"added_tokens": [*parts.get("added_tokens", ()), *added]}, ensure_ascii=False)
    grown = HuggingFaceTokenizer(tokenizer.name, definition, tokenizer.config | settings)
    return grown.with_start(bool(tokenizer.start))
