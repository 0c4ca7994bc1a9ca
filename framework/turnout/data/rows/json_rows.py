"""JSON Lines, and one JSON array of objects."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from pydantic_core import from_json

from turnout.base.errors import UserError
from turnout.data.rows import batch
from turnout.data.rows.batch import ABSENT, Choose, OptionalField, Rows, chosen_fields, no_field, too_long

_Records = tuple[Sequence[int], list[Any]]
"""The line on which each of some JSON values starts, and the values."""

_ARRAY = re.compile(r"\s*\[")
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()
_LONGEST_TOKEN = 16
"""A value that is only cut short fails within this many characters of the cut, unless that is in a string."""


def json_rows(path: Path, file: IO[str], choose: Choose) -> Iterator[Rows]:
    """The first object says which fields the file has."""
    head = file.read(batch.BATCH_CHARACTERS)
    fields = None
    for numbers, records in _Array(path, file, head).records() if _ARRAY.match(head) else _lines(path, file, head):
        if not records:
            continue
        if fields is None:
            place = f"{path}:{numbers[0]}"
            fields = chosen_fields(place, list(_as_object(place, records[0])), choose)
        try:
            columns = {field: _column(records, field) for field in fields}
        except (KeyError, TypeError, AttributeError):
            for number, record in zip(numbers, records, strict=True):
                for field in fields:
                    if field not in _as_object(f"{path}:{number}", record) and not isinstance(field, OptionalField):
                        raise no_field(f"{path}:{number}", field, list(record)) from None
            raise
        yield Rows(path, numbers, columns)


def _column(records: Sequence[Any], field: str) -> Sequence[Any]:
    if isinstance(field, OptionalField):
        return [record.get(field, ABSENT) for record in records]
    return [record[field] for record in records]


def _as_object(place: str, record: Any) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise UserError(f'{place}: each row must be one JSON object, such as {{"text": "..."}}.')
    return record


def _lines(path: Path, file: IO[str], text: str) -> Iterator[_Records]:
    first = 1
    while text:
        lines = text.split("\n")
        last = lines.pop()
        if last:
            lines.append(last + file.readline(batch.MAX_ROW_CHARACTERS))
            if len(lines[-1]) >= batch.MAX_ROW_CHARACTERS:
                raise too_long(f"{path}:{first + len(lines) - 1}")
        numbers: Sequence[int] = range(first, first + len(lines))
        try:
            # This parser is several times as fast as the standard one, which takes over where it gives up.
            records = [from_json(line, cache_strings="keys") for line in lines]
        except ValueError:
            # Files that were joined end to end have a byte-order mark at the start of each.
            kept = {n: row for n, line in enumerate(lines, first) if (row := line.removeprefix("\ufeff").strip())}
            numbers, records = list(kept), [_parse_line(path, *pair) for pair in kept.items()]
        yield numbers, records
        first, text = first + len(lines), file.read(batch.BATCH_CHARACTERS)


def _parse_line(path: Path, number: int, line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise UserError(
            f"{path}:{number}: this is not JSON ({reason}). Each line must be one whole JSON object, "
            "or else the file one array of objects."
        ) from error


class _Array:
    """Walks through an array of any size, holding only the text of the values that it is at."""

    def __init__(self, path: Path, file: IO[str], head: str) -> None:
        self._path, self._file, self._text = path, file, head
        self._at = head.index("[") + 1
        self._line, self._counted = 1, 0

    def records(self) -> Iterator[_Records]:
        numbers, records, size = [], [], 0
        more = self._peek() != "]" or self._take("]") != "]"
        while more:
            self._peek()
            numbers.append(self._line_at(self._at))
            record, length = self._value()
            records.append(record)
            more = self._take(",]") == ","
            if (size := size + length) >= batch.BATCH_CHARACTERS or not more:
                yield numbers, records
                numbers, records, size = [], [], 0
        if self._peek():
            raise self._malformed(self._at, "there is more after the array")

    def _peek(self) -> str:
        """The next character that is not white space, or nothing at the end of the file."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]  # It always matches.
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _take(self, allowed: str) -> str:
        if not (character := self._peek()) or character not in allowed:
            raise self._malformed(self._at, "Expecting ',' or ']'" if character else "the array is cut short")
        self._at += 1
        return character

    def _value(self) -> tuple[Any, int]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < _LONGEST_TOKEN
                if not (cut and self._read_more()):
                    raise self._malformed(error.pos, error.msg) from error
            except (ValueError, RecursionError) as error:
                raise self._malformed(self._at, error) from error
            else:
                length, self._at = end - self._at, end
                return value, length

    def _read_more(self) -> bool:
        """Doubling what is held keeps the work on a long value in proportion to its length."""
        line, held = self._line_at(self._at), len(self._text) - self._at
        if held >= batch.MAX_ROW_CHARACTERS:
            raise too_long(f"{self._path}:{line}")
        if more := self._file.read(max(held, batch.BATCH_CHARACTERS)):
            self._text, self._at, self._counted = self._text[self._at :] + more, 0, 0
        return bool(more)

    def _line_at(self, offset: int) -> int:
        self._line, self._counted = self._line + self._text.count("\n", self._counted, offset), offset
        return self._line

    def _malformed(self, offset: int, reason: object) -> UserError:
        return UserError(f"{self._path}:{self._line_at(offset)}: this is not JSON ({reason}). Mend or write it again.")
