"""A tokenizer's chat template, rendered to the text that Transformers' `apply_chat_template` gives."""

__lazy_modules__ = ["jinja2", "jinja2.sandbox"]

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from turnout.base.errors import UserError
from turnout.contracts.conversation import Message
from turnout.contracts.tokenizer import Tokenizer

_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")
"""Transformers' own tag, which changes no text. `with` gives its body a scope in the same way."""


class Rejected(ValueError):
    """A template cannot render a conversation."""


class ChatTemplate:
    """Templates come from the Hub, so they run in Jinja's immutable sandbox and are given only JSON values."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not (sources := tokenizer.chat_templates):
            raise UserError(
                f"The tokenizer '{tokenizer.name}' has no chat template, which conversations need. Set "
                "data.chat_template to a Jinja file, or to a chat model such as HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        day = tokenizer.chat_date
        now = datetime.now() if day is None else datetime.combine(day, datetime.min.time())
        self._templates = {name: _compiled(text, tokenizer.name) for name, text in sources.items()}
        self._source, self._roles = "".join(sources.values()), set(_USUAL_ROLES)
        self._globals = {
            **next(iter(self._templates.values())).globals,
            **{key: value for key, value in tokenizer.config.items() if key.endswith("_token") and type(value) is str},
            "raise_exception": _reject,
            "strftime_now": now.strftime,
            "tools": None,
            "documents": None,
        }

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any], *, prompt: bool = False) -> str:
        """With `prompt`, the text ends where the model is to answer. Raises `Rejected`."""
        name = "tool_use" if "tools" in variables and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise Rejected(f"the tokenizer has no default chat template, only {', '.join(self._templates)}")
        template = self._templates[name]
        values = {**self._globals, **variables, "messages": messages, "add_generation_prompt": prompt}
        try:
            # `Template.render` would spend as long on merging the globals as a short conversation takes.
            return "".join(template.root_render_func(template.new_context(values, shared=True)))
        except Rejected:
            raise
        except Exception as error:  # A template may do anything with a value that it does not expect.
            raise Rejected(f"the chat template fails on it ({type(error).__name__}: {error})") from error

    def fitted(self, messages: Sequence[Message]) -> list[Message]:
        """The messages with their text parts joined, unless the template takes parts. Raises `Rejected`."""
        fitted = list(messages)
        for number, message in enumerate(messages):
            if (role := message["role"]) not in self._roles:
                if f"'{role}'" not in self._source and f'"{role}"' not in self._source:
                    raise Rejected(f"message {number + 1} has the role '{role:.40}', which the chat template lacks")
                self._roles.add(role)
            if isinstance(content := message.get("content"), str):
                continue
            if content is None:
                fitted[number] = message if self._takes_calls_alone else {**message, "content": ""}
            elif not self._takes_parts:
                fitted[number] = {**message, "content": "".join(part["text"] for part in content)}
        return fitted

    @cached_property
    def _takes_parts(self) -> bool:
        def said(content: Callable[[str], Any]) -> str:
            roles = ("user", "assistant")
            return self.render([{"role": role, "content": content(role[0])} for role in roles], {})

        with suppress(Rejected):
            return said(lambda text: [{"type": "text", "text": text}]) == said(str)
        return False

    @cached_property
    def _takes_calls_alone(self) -> bool:
        """Whether a message that calls a tool may have no content."""
        call = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {}}}
        with suppress(Rejected):
            return bool(
                self.render([{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [call]}], {})
            )
        return False


def _compiled(text: str, owner: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    try:
        return environment.from_string(_GENERATION_TAG.sub(r"\1with\2", text))
    except (TemplateSyntaxError, RecursionError) as error:
        line = f" at line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
        raise UserError(f"The chat template of '{owner}' is not valid Jinja{line}: {error}") from error


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts the keys and escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _reject(reason: str) -> NoReturn:
    raise Rejected(f"the chat template refuses it ({reason})")
