"""Read documents from text, JSON Lines and Parquet files, in bounded memory."""

import io
import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO

from pydantic import field_validator

from turnout.base.errors import UserError, suggestion
from turnout.base.storage import reading
from turnout.contracts.options import Options
from turnout.data.compressed import decompressed, suffixes

Fragment = tuple[str, bool]
"""Some text, and whether a document ends with it."""

FRAGMENT_CHARACTERS = 2**16
MAX_LINE_CHARACTERS = 2**28

_JSON_LINES = (".jsonl", ".ndjson", ".json")


class TextFormat(Options):
    """How text is stored."""

    field: str = "text"
    """The key or column that holds the text, in JSON Lines and Parquet."""
    encoding: str = "utf-8"
    """Of text and JSON Lines files, under any name that Python knows, such as `cp1252` or `utf-16`."""

    @field_validator("encoding")
    @classmethod
    def _known(cls, encoding: str) -> str:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding)
        except LookupError:
            raise ValueError(f"there is no text encoding called '{encoding}'") from None
        return encoding


def read_documents(files: Sequence[Path], form: TextFormat, report: Callable[[int], None]) -> Iterator[Fragment]:
    """The text of the files, in order. A text file is one document, and so is a JSON line or a Parquet row.

    `report` is told now and then how many stored bytes have been read.
    """
    done = 0
    for path in files:
        with reading(path), path.open("rb") as file:
            unreported = 0
            for fragment in _fragments(path, file, form):
                yield fragment
                if (unreported := unreported + len(fragment[0])) >= FRAGMENT_CHARACTERS:
                    unreported = 0
                    report(done + file.tell())
            report(done := done + path.stat().st_size)


def _fragments(path: Path, file: IO[bytes], form: TextFormat) -> Iterator[Fragment]:
    kind = suffixes(path)[0]
    if kind == ".parquet":
        yield from _parquet(path, file, form.field)
        return
    # Bytes that do not decode become lone surrogates, so that they can be reported with their line.
    with decompressed(path, file) as stream, io.TextIOWrapper(stream, form.encoding, "surrogateescape") as text:
        try:
            yield from _json_lines(path, text, form) if kind in _JSON_LINES else _plain(path, text, form)
        except UnicodeError as error:
            raise _undecodable(str(path), form) from error


def _plain(path: Path, file: IO[str], form: TextFormat) -> Iterator[Fragment]:
    line, text = 1, file.read(FRAGMENT_CHARACTERS).removeprefix("\ufeff")
    # Archives and UTF-16 can be valid UTF-8, but no text is this full of NULs.
    if text.count("\0", 0, 512) > min(len(text), 512) // 16:
        raise _undecodable(f"{path}:1", form)
    while text:
        if (bad := _first_surrogate(text)) is not None:
            raise _undecodable(f"{path}:{line + text.count(chr(10), 0, bad)}", form)
        yield text, False
        line, text = line + text.count("\n"), file.read(FRAGMENT_CHARACTERS)
    yield "", True


def _json_lines(path: Path, file: IO[str], form: TextFormat) -> Iterator[Fragment]:
    name = str(path)
    for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS), ""), 1):
        if len(line) == MAX_LINE_CHARACTERS:
            raise UserError(f"{path}:{number}: a line may have {MAX_LINE_CHARACTERS:,} characters. Split the document.")
        # Files that were joined end to end have a byte-order mark at the start of each.
        if line := line.removeprefix("\ufeff").strip():
            yield _text_of_line(line, f"{name}:{number}", form), True


def _text_of_line(line: str, place: str, form: TextFormat) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        if "\0" in line or _first_surrogate(line) is not None:
            raise _undecodable(place, form) from error
        reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise UserError(f"{place}: this is not JSON ({reason}). Each line must be one whole JSON object.") from error
    if not isinstance(record, dict):
        raise UserError(f'{place}: each line must be one JSON object, such as {{"{form.field}": "..."}}.')
    if form.field not in record:
        raise _no_field(place, form.field, list(record))
    if not isinstance(text := record[form.field], str):
        raise UserError(f"{place}: '{form.field}' is {json.dumps(text)[:40]}, not a string. Mend or remove the line.")
    if _first_surrogate(text) is None:
        return text
    if _first_surrogate(line) is not None:
        raise _undecodable(place, form)
    raise UserError(f"{place}: '{form.field}' has half of a surrogate pair, which is not text. Mend or remove it.")


def _parquet(path: Path, file: IO[bytes], field: str) -> Iterator[Fragment]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise UserError(f"Reading {path} needs pyarrow: pip install 'turnout[parquet]'.") from error
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        if field not in table.schema_arrow.names:
            raise _no_field(str(path), field, table.schema_arrow.names)
        batches = table.iter_batches(batch_size=256, columns=[field], use_threads=False)
        for row, text in enumerate((text for batch in batches for text in batch.column(0).to_pylist()), 1):
            if not isinstance(text, str):
                found = "null" if text is None else type(text).__name__
                raise UserError(f"{path}, row {row}: '{field}' is {found}, not a string. Mend or remove the row.")
            yield text, True
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise UserError(f"{path} is cut short or is not a Parquet file ({error}). Copy it again.") from error


def _first_surrogate(text: str) -> int | None:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def _undecodable(place: str, form: TextFormat) -> UserError:
    return UserError(
        f"{place}: this is not {form.encoding} text. Save it as UTF-8, or name its encoding (such as cp1252 or "
        "utf-16) with --encoding, or with `encoding` beside its path in a recipe. If it is not text, leave it out."
    )


def _no_field(place: str, field: str, known: Sequence[str]) -> UserError:
    return UserError(
        f"{place}: there is no field '{field}'. {suggestion(field, known[:20])} "
        "Name the field with --field, or with `field` beside the path in a recipe."
    )
