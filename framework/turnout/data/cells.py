"""From the cells of a table to documents: text or token ids, whichever format stored them."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from turnout.base.errors import UserError
from turnout.contracts.source import Ids
from turnout.data.rows import Rows

ID_FIELDS = ("input_ids", "tokens", "token_ids")
PADDING_MASK = "attention_mask"
"""Beside a column of ids, this one is 0 for the padding."""

_WRITTEN_IDS = re.compile(r"\[[-\d\s,.]*\d[-\d\s,.]*\]")
_NO_IDS = np.empty(0, np.int64)


def usual_field(names: Sequence[str]) -> str:
    """The field to read when none is named."""
    # A name in lower case wins over one that differs from it only in case.
    spelled = {name.lower(): name for name in sorted(names)}
    return next((spelled[name] for name in ("text", *ID_FIELDS) if name in spelled), "text")


def is_empty(cell: Any) -> bool:
    """pandas gives NaN for a missing string, and Python writes that into JSON."""
    return cell is None or (cell != cell if isinstance(cell, float) else hasattr(cell, "__len__") and not len(cell))


def holds_ids(field: str, cell: Any) -> bool:
    """Whether a column is of token ids, given its first cell that is not empty. In CSV they are written out."""
    if isinstance(cell, str):
        bare = field.lower() in ID_FIELDS and _WRITTEN_IDS.fullmatch(f"[{cell}]")
        return field.lower() != "text" and bool(bare or _WRITTEN_IDS.fullmatch(cell))
    return isinstance(cell, np.ndarray) or (isinstance(cell, list) and isinstance(cell[0], int))


def texts(rows: Rows, field: str) -> Iterator[str | None]:
    """Each row's text. That is empty for a null, and None where it is not valid Unicode."""
    for row, cell in enumerate(rows.columns[field]):
        try:
            if isinstance(cell, str):
                if not cell.isascii():
                    cell.encode()  # JSON can spell half of a surrogate pair.
            elif isinstance(cell, bytes):
                cell = cell.decode("utf-8-sig")
            elif is_empty(cell):
                cell = ""
            else:
                raise _unfit(rows, row, field, "text or a list of token ids")
        except UnicodeError:
            cell = None
        yield cell


def token_ids(rows: Rows, field: str) -> Iterator[Ids]:
    """Each row's ids, without any padding. A null has none."""
    for row in range(len(rows.numbers)):
        ids = _integers(rows, row, field)
        if PADDING_MASK in rows.columns and len(mask := _integers(rows, row, PADDING_MASK)):
            if len(mask) != len(ids):
                raise _unfit(rows, row, PADDING_MASK, f"as long as '{field}'")
            ids = ids[mask != 0]
        yield ids


def _integers(rows: Rows, row: int, field: str) -> Ids:
    if isinstance(cell := rows.columns[field][row], np.ndarray):
        return cell
    if is_empty(cell):
        return _NO_IDS
    try:
        if isinstance(cell, str):
            return np.array(cell.strip("[]").replace(",", " ").split(), np.int64)
        if (ids := np.array(cell)).dtype.kind in "iu" and ids.ndim == 1:
            return ids
    except (ValueError, OverflowError):
        pass
    raise _unfit(rows, row, field, "a whole list of token ids")


def _unfit(rows: Rows, row: int, field: str, expected: str) -> UserError:
    return UserError(
        f"{rows.place(row)}: '{field}' is {rows.columns[field][row]!r:.60}, not {expected}. "
        "Mend or remove the row, or name another field."
    )
