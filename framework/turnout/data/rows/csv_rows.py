"""CSV and TSV with a header.

One regular expression matches a row. The `csv` module takes longer over long cells than the tokenizer does, and
pyarrow's reader names no lines, limits a row to its block size, and accepts a quote that is never closed.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from turnout.base.errors import UserError
from turnout.data.rows import batch
from turnout.data.rows.batch import Choose, Rows, chosen_fields, too_long

_EXCEL_HINT = re.compile(r"sep=.\s*")
_OPEN_QUOTE = r'"[^"]*+(?:""[^"]*+)*+'
_LINE_END = r"(?:\r\n|\n|\r)"


class _Dialect:
    def __init__(self, delimiter: str, quoted: bool) -> None:
        self.delimiter, self.quoted = delimiter, quoted
        between = self._between = re.escape(delimiter)
        bare = rf"[^{between}\r\n]*+"
        cell = self._cell = rf'(?:{_OPEN_QUOTE}"|(?!"){bare})' if quoted else bare
        self.blank = re.compile(rf"[{between} \t]*+{_LINE_END}")
        self.any_row = re.compile(rf"(?:{cell}{between})*+{cell}{_LINE_END}")
        self.cut_row = re.compile(rf"(?:{cell}{between})*+(?:{cell}|{_OPEN_QUOTE})\Z")

    def row(self, width: int, wanted: Sequence[int]) -> re.Pattern[str]:
        """Matches a row of so many cells, with a group for each of the wanted ones."""
        cells = (f"(?P<c{place}>{self._cell})" if place in wanted else self._cell for place in range(width))
        return re.compile(self._between.join(cells) + _LINE_END)

    def cells(self, row: str) -> list[str]:
        return list(map(self.content, re.findall(rf"({self._cell})(?:{self._between}|{_LINE_END})", row)))

    def content(self, cell: str) -> str:
        return cell[1:-1].replace('""', '"') if self.quoted and cell.startswith('"') else cell

    def malformed(self, place: str, reason: str) -> UserError:
        return UserError(
            f"{place}: this row is malformed: {reason}. A cell with {self.delimiter!r}, a quote or a line break must "
            "be in quotes. If quotes mean nothing in this file, set `quoted: false` (or --no-quoted)."
        )


def csv_rows(path: Path, file: IO[str], choose: Choose, *, tabs: bool, quoted: bool) -> Iterator[Rows]:
    """Every cell is a string. The header shows whether commas, semicolons, tabs or bars divide them."""
    header, line = file.readline(batch.MAX_ROW_CHARACTERS), 1
    while header.isspace() or _EXCEL_HINT.fullmatch(header):
        header, line = file.readline(batch.MAX_ROW_CHARACTERS), line + 1
    if not header:
        return
    dialect = _Dialect(max("\t,;|" if tabs else ",;\t|", key=re.sub('"[^"]*"', "", header).count), quoted)
    newline, header = "\r" if header.endswith("\r") else "\n", header.rstrip("\r\n") + "\n"
    if not dialect.any_row.fullmatch(header):
        raise dialect.malformed(f"{path}:{line}", "the header must be one line of names")
    names = [name.strip() for name in dialect.cells(header)]
    places = {field: names.index(field) for field in chosen_fields(f"{path}:{line}", names, choose) if field in names}
    row, groups = dialect.row(len(names), list(places.values())), {key: f"c{place}" for key, place in places.items()}

    rest, line, ended = "", line + 1, False
    while not ended:
        # Doubling what is held keeps the work on a long row in proportion to its length.
        ended = not (more := file.read(max(len(rest), batch.BATCH_CHARACTERS)))
        text, at, numbers, matches = rest + (more or "\n" * bool(rest)), 0, [], []
        while match := row.match(text, at) or dialect.blank.match(text, at):
            if match.re is row and text[at] not in "\r\n":
                numbers.append(line)
                matches.append(match)
            line, at = line + text.count(newline, at, match.end()), match.end()
        columns: dict[str, Sequence[Any]] = {
            field: [dialect.content(match[group]) for match in matches] for field, group in groups.items()
        }
        yield Rows(path, numbers, columns)
        if rest := text[at:]:
            _check_only_cut(f"{path}:{line}", rest, dialect, len(names), ended=ended)


def _check_only_cut(place: str, rest: str, dialect: _Dialect, width: int, *, ended: bool) -> None:
    """Refuse text that does not start with a row, unless more of the file may complete one."""
    if other := dialect.any_row.match(rest):
        raise dialect.malformed(place, f"it has {len(dialect.cells(other[0]))} cell(s), and the header has {width}")
    if not dialect.cut_row.match(rest):
        raise dialect.malformed(place, "a cell goes on after its closing quote")
    if ended:
        raise dialect.malformed(place, "a quote is never closed")
    if len(rest) >= batch.MAX_ROW_CHARACTERS:
        raise too_long(place)
