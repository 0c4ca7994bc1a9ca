"""The one reader of rows: any tabular file, as batches of the fields that the caller chooses, in bounded memory."""

from collections.abc import Generator
from pathlib import Path
from typing import IO

from turnout.data.decoding import decoded
from turnout.data.formats import Format
from turnout.data.rows.arrow_rows import arrow_rows
from turnout.data.rows.batch import ABSENT, Choose, OptionalField, Rows
from turnout.data.rows.csv_rows import csv_rows
from turnout.data.rows.json_rows import json_rows

__all__ = ["ABSENT", "Choose", "OptionalField", "Rows", "read_rows"]


def read_rows(
    path: Path, content: IO[bytes], format: Format, choose: Choose, *, encoding: str, quoted: bool
) -> Generator[Rows, None, None]:
    """The rows in a file's content. `path` only names it in messages."""
    if format in ("parquet", "arrow"):
        yield from arrow_rows(path, content, choose, parquet=format == "parquet")
    elif format in ("csv", "tsv"):
        with decoded(path, content, encoding, newline="") as text:
            yield from csv_rows(path, text, choose, tabs=format == "tsv", quoted=quoted)
    else:
        with decoded(path, content, encoding) as text:
            yield from json_rows(path, text, choose)
