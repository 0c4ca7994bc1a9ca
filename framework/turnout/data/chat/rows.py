"""From the rows of a table to conversations, in each of the layouts that data sets use."""

import ast
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from turnout.base.errors import UserError
from turnout.contracts.conversation import Conversation, Message
from turnout.data.cells import is_empty
from turnout.data.rows import ABSENT, OptionalField, Rows

_LISTS = ("messages", "conversations", "conversation")
_PAIRS = (("prompt", "completion"), ("instruction", "output"))
_BESIDE = ("input", "history", "system", "tools", "chat_template_kwargs", "text")
_FIELDS = (*_LISTS, *(name for pair in _PAIRS for name in pair), *_BESIDE)
_ROLES = {"human": "user", "observation": "tool", "function_response": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"
)
_REASONING = ("reasoning_content", "thinking", "reasoning")

_Row = Mapping[str, Any]


def conversation_fields(names: Sequence[str], named: str | None) -> list[str]:
    """The fields to read, given those that a file is known to have and any that the user named."""
    spelled = {name.lower(): name for name in sorted(names)}
    wanted = _FIELDS if named is None else ("system", "tools", "chat_template_kwargs")
    others = (OptionalField(spelled.get(name, name)) for name in wanted)
    return [*([] if named is None else [named]), *(name for name in others if name != named)]


def holds_conversations(rows: Rows, named: str | None) -> bool:
    """Whether any of a file's first rows is one. A field that the user names counts if it holds messages."""
    present = {name.lower() for name, cells in rows.columns.items() if any(cell is not ABSENT for cell in cells)}
    if named is None and "text" not in present and any(present.issuperset(pair) for pair in _PAIRS):
        return True  # Their cells may be empty, which the error then says.
    for row in _records(rows):
        if row is None:
            continue
        if named is None and any(pair[0] in row and pair[1] in row for pair in _PAIRS):
            return True
        for cell in map(row.get, _LISTS if named is None else [named.lower()]):
            written = isinstance(cell, str) and cell.lstrip().startswith("[") and (named or "").lower() in ("", *_LISTS)
            if written or (isinstance(cell, list) and isinstance(cell[0], dict)):
                return True
    return False


def conversations(rows: Rows, named: str | None) -> Iterator[Conversation | str]:
    """Each row's conversation. A row that has only `text` gives that, and a blank one gives the empty string."""
    for number, row in enumerate(_records(rows)):
        try:
            if row is None:
                raise ValueError("it has no 'messages', nor any other field of a conversation, nor 'text'")
            yield _conversation(row, named, rows.place(number))
        except (ValueError, RecursionError) as error:
            raise UserError(f"{rows.place(number)}: {error}. Mend or remove the row.") from error


def as_messages(value: Any) -> list[Message]:
    """Messages as a template takes them, from OpenAI's form or ShareGPT's. Raises `ValueError` for anything else."""
    if not isinstance(value, list | tuple):
        raise ValueError(f"a conversation is a list of messages, not {value!r:.60}")
    return [_message(item, number) for number, item in enumerate(value, 1)]


def _records(rows: Rows) -> Iterator[_Row | None]:
    """The cells that are not empty. None stands for a row that has none of the fields."""
    names = [name.lower() for name in rows.columns]
    for cells in zip(*rows.columns.values(), strict=True):
        present = [(name, cell) for name, cell in zip(names, cells, strict=True) if cell is not ABSENT]
        row = {name: cell for name, cell in present if not is_empty(cell)}
        yield None if not present else row if rows.lines else _without_nulls(row)


def _without_nulls(value: Any) -> Any:
    """Arrow gives every struct in a column the same keys, and fills those that it lacked with null."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _conversation(row: _Row, named: str | None, place: str) -> Conversation | str:
    if listed := [name for name in (_LISTS if named is None else [named.lower()]) if name in row]:
        messages = as_messages(_parsed(row, listed[0]))
    elif "prompt" in row and "completion" in row:
        context = [{**message, "weight": 0} for message in _said(row, "prompt", "user")]
        messages = context + _said(row, "completion", "assistant")
    elif "instruction" in row and "output" in row:
        messages = _alpaca(row)
    elif "text" in row:
        return _text(row, "text")
    elif lacking := [(a, b) for pair in _PAIRS for a, b in (pair, pair[::-1]) if a in row]:
        raise ValueError("it has '{}', and its '{}' is missing or empty".format(*lacking[0]))
    else:
        return ""
    if not messages:
        return ""
    if "system" in row and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(row, "system")})
    variables = _parsed(row, "chat_template_kwargs") if "chat_template_kwargs" in row else {}
    if not isinstance(variables, dict):
        raise ValueError(f"'chat_template_kwargs' is {variables!r:.60}, not an object")
    tools = _parsed(row, "tools") if "tools" in row else None
    return Conversation(messages, variables | {"tools": tools} if tools else variables, place)


def _alpaca(row: _Row) -> list[Message]:
    history = _parsed(row, "history") if "history" in row else []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise ValueError("'history' must be a list of [question, answer] pairs")
    question = "\n\n".join(_text(row, name) for name in ("instruction", "input") if name in row)
    said = [*(text for pair in history for text in pair), question, _text(row, "output")]
    return as_messages([{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(said)])


def _said(row: _Row, name: str, role: str) -> list[Message]:
    cell = row[name]
    if isinstance(cell, str) and cell.startswith(('[{"role"', "[{'role'", '[{"content"', "[{'content'")):
        cell = _parsed(row, name)
    return as_messages(cell) if isinstance(cell, list) else [{"role": role, "content": _text(row, name)}]


def _text(row: _Row, name: str) -> str:
    """A spreadsheet or pandas turns an answer such as 42 into a number."""
    if isinstance(cell := row[name], str) or type(cell) in (int, float):
        return str(cell)
    if isinstance(cell, bytes):
        return cell.decode("utf-8-sig")
    raise ValueError(f"'{name}' is {cell!r:.60}, not text")


def _parsed(row: _Row, name: str) -> Any:
    """A cell that CSV holds as text: JSON, or the Python literal that pandas writes."""
    if not isinstance(cell := row[name], str):
        return cell
    try:
        return json.loads(cell)
    except ValueError as error:
        try:
            return ast.literal_eval(cell.strip())
        except (ValueError, SyntaxError, TypeError, MemoryError):
            raise ValueError(f"'{name}' is not JSON ({error})") from None


def _message(item: Any, number: int) -> Message:
    if not isinstance(item, dict):
        raise ValueError(f'message {number} is {item!r:.60}, not an object with a "role" and a "content"')
    message = {key: value for key, value in item.items() if value is not None}
    for ours, share_gpt in (("role", "from"), ("content", "value")):
        if ours not in message and share_gpt in message:
            message[ours] = message.pop(share_gpt)
    if not isinstance(role := message.get("role"), str):
        raise ValueError(f"message {number} has no role")
    role = role.strip().lower()
    message["role"] = _ROLES.get(role, role)
    if role == "function_call" and "content" in message:
        calls = _parsed(message, "content")
        called = [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]
        message |= {"content": "", "tool_calls": called}
    if len(message) > 2 and (reasoning := next((message[key] for key in _REASONING if key in message), None)):
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}  # Templates read either name.
    if not isinstance(content := message.get("content"), str):
        _check_content(content, number, calls="tool_calls" in message)
    return message


def _check_content(content: Any, number: int, *, calls: bool) -> None:
    if content is None and not calls:
        raise ValueError(f"message {number} has no content")
    if content is not None and not isinstance(content, list):
        raise ValueError(f"the content of message {number} is {content!r:.60}, not text")
    for part in content or ():
        if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
            raise ValueError(f"message {number} has the part {part!r:.60}, and only parts of text can be read")
