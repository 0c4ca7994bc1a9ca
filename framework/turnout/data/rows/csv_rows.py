"""CSV and TSV with a header. The standard library names the line of a fault, where pyarrow accepts an open quote."""

import csv
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import IO

from turnout.base.errors import UserError
from turnout.data.rows import batch
from turnout.data.rows.batch import Choose, Rows, chosen_fields

_EXCEL_HINT = re.compile(r"sep=(.)\s*")


def csv_rows(path: Path, file: IO[str], choose: Choose, *, tabs: bool, quoted: bool) -> Iterator[Rows]:
    """Every cell is a string. The header shows whether commas, semicolons, tabs or bars divide them."""
    header, skipped = file.readline(batch.MAX_ROW_CHARACTERS), 0
    while header.isspace() or _EXCEL_HINT.fullmatch(header):
        header, skipped = file.readline(batch.MAX_ROW_CHARACTERS), skipped + 1
    delimiter = "\t" if tabs else max(",;\t|", key=re.sub('"[^"]*"', "", header).count)
    csv.field_size_limit(max(csv.field_size_limit(), batch.MAX_ROW_CHARACTERS))
    reader = csv.reader(
        chain([header], file), delimiter=delimiter, quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE, strict=True
    )
    line = skipped + 1
    try:
        if not (names := [name.strip() for name in next(reader)]):
            return
        places = {field: names.index(field) for field in chosen_fields(f"{path}:{line}", names, choose)}

        def gathered(numbers: list[int], rows: list[list[str]]) -> Rows:
            return Rows(path, numbers, {field: [row[place] for row in rows] for field, place in places.items()})

        numbers, rows, size, line = [], [], 0, skipped + reader.line_num + 1
        for row in reader:
            if len(row) == len(names):
                numbers.append(line)
                rows.append(row)
                if (size := size + sum(map(len, row)) + len(row)) >= batch.BATCH_CHARACTERS:
                    yield gathered(numbers, rows)
                    numbers, rows, size = [], [], 0
            elif "".join(row).strip():
                raise csv.Error(f"it has {len(row)} cell(s), and the header has {len(names)}")
            line = skipped + reader.line_num + 1
        yield gathered(numbers, rows)
    except csv.Error as error:
        raise UserError(
            f"{path}:{line}: this row is malformed ({error}). A cell with {delimiter!r}, a quote or a line break "
            "must be in quotes. If quotes mean nothing in this file, set `quoted: false` (or --no-quoted)."
        ) from error
