"""Where the assistant's turns lie in a rendered conversation, for any template.

Few templates mark the turns, and many render a turn differently once others follow it. So the conversation is rendered
a second time with a mark at the end of each message's text. That shows where each message ends, in linear time and
whatever the messages quote. A turn begins after the text that a generation prompt puts behind the message before it,
and runs through the first end-of-turn token after its own text.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from turnout.contracts.conversation import Message
from turnout.contracts.tokenizer import Tokenizer
from turnout.data.chat.template import ChatTemplate, Rejected

_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
"""Unicode keeps these two out of text, for a program's own use."""
_MARK = re.compile(f"{_OPEN}([0-9]{{1,9}}){_CLOSE}")
_REVERSED_TAIL = re.compile(r"(?:\s|>[\w:-]{1,40}/<)*+")
"""Templates strip white space and look for closing tags, so the mark goes before those."""
_WORD_OR_TAG = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)
_SYSTEM = ("system", "developer")
_MOST_REMEMBERED = 4096

_Variables = Mapping[str, Any]


class Turns:
    """What a template writes around turns is learned once, from a short conversation."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._template, self._openings = template, dict[object, str]()
        self._added = sorted((token for token in tokenizer.added_tokens if token.strip()), key=len, reverse=True)
        sample = [_marked({"role": ("user", "assistant")[n % 2], "content": "a"}, n) for n in range(4)]
        self.sample = ""
        """A rendered conversation, which shows the template's special tokens."""
        with suppress(Rejected):
            self.sample = template.render(sample[:2], {})
            self.sample = template.render(sample, {})
        pieces = _MARK.split(self.sample)
        following = dict(zip(pieces[1::2], pieces[2::2], strict=True))
        between, self._closing = following.get("1", ""), following.get("3", following.get("1", ""))
        self.end_token = self._first_added(self._closing) or self._first_added(between)
        """The token with which the model ends its answer, if the template has one."""
        ends = filter(None, [self.end_token, self._first_added(between)])
        self._end = re.compile("|".join(map(re.escape, ends)) or "(?!)")

    def find(self, messages: Sequence[Message], variables: _Variables) -> tuple[str, list[int]]:
        """The text, and the offsets in it at which each turn starts and stops. Raises `Rejected`."""
        text = self._template.render(messages, variables)
        marked = [_marked(message, number) for number, message in enumerate(messages)]
        ends = self._ends_of_messages(text, marked, variables)
        edges: list[int] = []
        asked = answered = 0
        for number, message in enumerate(messages):
            if message["role"] == "user":
                asked = answered = number
            elif message["role"] == "assistant":
                if number and message.get("weight") != 0:
                    if number - 1 in ends:
                        recent = _recent(marked, asked, answered, number)
                        after, opening = ends[number - 1], self._opening(recent, variables)
                    else:
                        after, opening = 0, self._template.render(messages[:number], variables, prompt=True)
                    start = after + _shared(opening, text, after)
                    if start < (edges[-1] if edges else 0) or start > ends.get(number, start):
                        raise Rejected(f"the chat template leaves unclear where message {number + 1} begins")
                    edges += start, self._stop(text, start, ends, number, message)
                answered = number
        return text, edges

    def _ends_of_messages(self, text: str, marked: Sequence[Message], variables: _Variables) -> dict[int, int]:
        """By their numbers. There are none if the marks change what the template writes."""
        try:
            pieces = _MARK.split(self._template.render(marked, variables))
        except Rejected:
            return {}
        ends, offset = {}, 0
        for piece, number in zip(pieces[::2], pieces[1::2], strict=False):
            ends[int(number)] = offset = offset + len(piece)
        return ends if "".join(pieces[::2]) == text else {}

    def _opening(self, recent: Sequence[Message], variables: _Variables) -> str:
        """What a generation prompt has after the mark of the last of these messages."""
        last, key = recent[-1], None
        if last["role"] == "user" and isinstance(last["content"], str):
            system = recent[0]["content"] if recent[0]["role"] in _SYSTEM else None
            key = str(system), last["content"].rpartition(_CLOSE)[2], str(variables) if variables else None
            if key in self._openings:
                return self._openings[key]
        opening = self._template.render(recent, variables, prompt=True).rpartition(_CLOSE)[2]
        if key is not None and len(self._openings) < _MOST_REMEMBERED:
            self._openings[key] = opening
        return opening

    def _stop(self, text: str, start: int, ends: Mapping[int, int], number: int, message: Message) -> int:
        said, limit = ends.get(number, start), max(start, ends.get(number + 1, len(text)))
        if found := self._end.search(text, said, limit):
            return found.end()
        if "tool_calls" in message and (at := text.rfind(last := self._last_of_call(message), said, limit)) >= 0:
            return at + len(last)
        if number not in ends:
            said += _shared(_last_text(message).strip(), text, start)
            return said if (at := text.find(self._closing, said, limit)) < 0 else at + len(self._closing)
        tail = _last_text(message)[_place_of_mark(_last_text(message)) :]
        return said + max(_shared(kept + self._closing, text, said) for kept in (tail, tail.rstrip()))

    def _first_added(self, text: str) -> str | None:
        return min((token for token in self._added if token in text), key=text.find, default=None)

    def _last_of_call(self, call: Message) -> str:
        """Some templates end a call of a tool with a tag of its own, and not as they end a turn."""
        text = self._template.render([{"role": "user", "content": "a"}, call], {}).rstrip()
        return str(_WORD_OR_TAG.findall(text[-64:] or " ")[-1])


def _recent(messages: Sequence[Message], asked: int, answered: int, stop: int) -> list[Message]:
    """A short conversation that ends as the first `stop` messages do: any system turn, the last question, and on."""
    system = [0] if messages[0]["role"] in _SYSTEM else []
    return [messages[number] for number in sorted({*system, asked, *range(answered, stop)})]


def _shared(expected: str, text: str, at: int) -> int:
    """How much of `expected` the text has from `at` on, in whole words and tags."""
    if text.startswith(expected, at):
        return len(expected)
    length = next(n for n, character in enumerate(expected) if not text.startswith(character, at + n))
    return next(part.start() for part in _WORD_OR_TAG.finditer(expected, max(0, length - 64)) if part.end() > length)


def _last_text(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else str(content[-1]["text"])


def _place_of_mark(text: str) -> int:
    if not text or not (text[-1] == ">" or text[-1].isspace()):
        return len(text)
    return len(text) - _REVERSED_TAIL.match(text[::-1]).end()  # type: ignore[union-attr]  # It always matches.


def _marked(message: Message, number: int) -> Message:
    """A message with no text gets no mark, since templates test for that."""
    text = _last_text(message)
    if not (place := _place_of_mark(text)):
        return message
    text, content = f"{text[:place]}{_OPEN}{number}{_CLOSE}{text[place:]}", message["content"]
    return {**message, "content": text if isinstance(content, str) else [*content[:-1], {**content[-1], "text": text}]}
