"""What the reader of each tabular format gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from turnout.base.errors import UserError, suggestion

BATCH_CHARACTERS = 2**15
MAX_ROW_CHARACTERS = 2**28

Choose = Callable[[Sequence[str]], Sequence[str]]
"""From the names of a file's fields to those that are wanted. No other field is decoded where the format allows."""


class OptionalField(str):
    """The name of a field that a file or a row may lack. Its cell is then `ABSENT`, or there is no such column."""


ABSENT = object()


@dataclass(frozen=True)
class Rows:
    """Some rows of a file, by column."""

    path: Path
    numbers: Sequence[int]
    """Of the line on which each row starts, or of the row itself in a format without lines. Both count from 1."""
    columns: dict[str, Sequence[Any]]
    """Each cell is a JSON value, `bytes`, or a NumPy array where the format has lists of integers."""
    lines: bool = True

    def place(self, row: int) -> str:
        """Where a row is, for messages."""
        return f"{self.path}:{self.numbers[row]}" if self.lines else f"{self.path}, row {self.numbers[row]}"


def chosen_fields(place: str, names: Sequence[str], choose: Choose) -> Sequence[str]:
    fields = choose(names)
    for field in fields:
        if field not in names and not isinstance(field, OptionalField):
            raise no_field(place, field, names)
        if names.count(field) > 1:
            raise UserError(f"{place}: two columns are named '{field}'. Rename one.")
    return fields


def no_field(place: str, field: str, known: Sequence[str]) -> UserError:
    return UserError(
        f"{place}: there is no field '{field}'. {suggestion(field, [name[:40] for name in known[:20]])} "
        "Name the field with --field, or with `field` beside the path in a recipe."
    )


def too_long(place: str) -> UserError:
    return UserError(f"{place}: a row may have {MAX_ROW_CHARACTERS:,} characters. Split the document.")
