"""The documents of text files and of tables, in bounded memory."""

import io
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from pydantic import field_validator

from turnout.base.errors import UserError
from turnout.contracts.options import Auto, Options
from turnout.contracts.source import Documents
from turnout.data import cells
from turnout.data.cache import content_hash
from turnout.data.chat.rows import conversation_fields, conversations, holds_conversations
from turnout.data.compressed import suffixes
from turnout.data.decoding import decoded, encoding_of, open_stored, read_head, undecodable
from turnout.data.formats import Format, format_by_name, guess_by_signature, guess_rows, is_binary
from turnout.data.rows import Choose, Rows, read_rows

Fragment = tuple[str, bool]
"""Some text, and whether a document ends with it."""
Report = Callable[[int], None]

FRAGMENT_CHARACTERS = 2**16


class TextFormat(Options):
    """How text is stored."""

    format: Format | Auto = "auto"
    """What the files hold. `auto` goes by their suffixes."""
    field: str | None = None
    """The key or column to read. By default a conversation's, or `text`, `input_ids`, `tokens` or `token_ids`."""
    encoding: str = "utf-8"
    """Of text, JSON and CSV without a byte-order mark, under any name that Python knows, such as `cp1252`."""
    quoted: bool = True
    """Whether quotes enclose cells in CSV and TSV. If not, they are part of the text."""

    @field_validator("encoding")
    @classmethod
    def _known(cls, encoding: str) -> str:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding)
        except LookupError:
            raise ValueError(f"there is no text encoding called '{encoding}'") from None
        return encoding


def open_documents(path: Path, form: TextFormat) -> Documents:
    """A file's documents: all its text as one, or one for each row. Nothing is decoded until they are read."""
    format = format_of(path, form) or "text"
    return _Prose(path, form) if format == "text" else _Table(path, form, format)


def format_of(path: Path, form: TextFormat) -> Format | None:
    """As the user or the suffix says, or else a signature that leaves no doubt."""
    if named := format_by_name(path) if form.format == "auto" else form.format:
        return named
    guess = guess_by_signature(read_head(path))
    return guess.format if guess else None


def _checked_encoding(path: Path, form: TextFormat, format: Format) -> str:
    """The file's encoding, unless its first bytes show that it is not what it was taken for."""
    head = read_head(path)
    if (guess := guess_by_signature(head)) and guess.format != format:
        raise guess.refusal(path, format)
    encoding = encoding_of(head, form.encoding)
    if format not in ("parquet", "arrow"):
        text = head.decode(encoding, "replace")
        if is_binary(text):
            raise undecodable(f"{path}:1", encoding)
        if format == "text" and form.format == "auto" and (guess := guess_rows(text)):
            raise guess.refusal(path, "prose")
    return encoding


class _Prose(Documents):
    options = ("format", "encoding")
    tokenized = False

    def __init__(self, path: Path, form: TextFormat) -> None:
        self.path, self._form = path, form

    def identity(self) -> object:
        return content_hash(self.path), suffixes(self.path)[1], self._form.format, self._form.encoding

    def read(self, report: Report) -> Iterator[Fragment]:
        encoding = _checked_encoding(self.path, self._form, "text")
        with open_stored(self.path) as (file, content), decoded(self.path, content, encoding) as text:
            yield text.read(FRAGMENT_CHARACTERS).removeprefix("\ufeff"), False
            for fragment in iter(partial(text.read, FRAGMENT_CHARACTERS), ""):
                report(file.tell())
                yield fragment, False
        yield "", True


class RowDocuments(Documents):
    """A document from each row, as text or as token ids. A subclass gives the rows."""

    field: str | None = None
    """The one to read, if the user named it."""

    @abstractmethod
    def rows(self, choose: Choose, report: Report) -> Generator[Rows, None, None]:
        """The file's rows, with the chosen fields in the order of the choice."""

    def _field_among(self, names: Sequence[str]) -> list[str]:
        return [self.field or cells.usual_field(names)]

    def _ids_and_padding_among(self, names: Sequence[str]) -> list[str]:
        return [*self._field_among(names), *{cells.PADDING_MASK}.intersection(names)]

    @cached_property
    def tokenized(self) -> bool:
        if self.conversational:
            return False
        with closing(self.rows(self._field_among, lambda done: None)) as batches:
            for rows in batches:
                ((field, column),) = rows.columns.items()
                for cell in column:
                    if not cells.is_empty(cell):
                        return cells.holds_ids(field, cell)
        return False

    def read(self, report: Report) -> Iterator[tuple[Any, bool]]:
        convert = cells.token_ids if self.tokenized else cells.texts
        self.broken = sound = 0
        for rows in self.rows(self._ids_and_padding_among if self.tokenized else self._field_among, report):
            documents = [(cell, True) for cell in convert(rows, next(iter(rows.columns))) if cell is not None]
            self.broken, sound = self.broken + len(rows.numbers) - len(documents), sound + len(documents)
            yield from documents
        if self.broken > sound:
            raise UserError(
                f"{self.path}: {self.broken:,} of its {self.broken + sound:,} rows are not UTF-8 text. "
                "Name the field that holds the text, or write the file again in UTF-8."
            )


class _Table(RowDocuments):
    def __init__(self, path: Path, form: TextFormat, format: Format) -> None:
        self.path, self.field, self._form, self._format = path, form.field, form, format
        textual = ("encoding", "quoted") if format in ("csv", "tsv") else ("encoding",)
        self.options = ("format", "field", *(() if format in ("parquet", "arrow") else textual))

    def identity(self) -> object:
        form = self._form
        return content_hash(self.path), suffixes(self.path)[1], self._format, form.field, form.encoding, form.quoted

    @cached_property
    def conversational(self) -> bool:
        with closing(self._conversation_rows(lambda done: None)) as batches:
            first = next((rows for rows in batches if rows.numbers), None)
        return first is not None and holds_conversations(first, self.field)

    def read(self, report: Report) -> Iterator[tuple[Any, bool]]:
        if not self.conversational:
            return super().read(report)
        return ((row, True) for rows in self._conversation_rows(report) for row in conversations(rows, self.field))

    def _conversation_rows(self, report: Report) -> Generator[Rows, None, None]:
        return self.rows(partial(conversation_fields, named=self.field), report)

    def rows(self, choose: Choose, report: Report) -> Generator[Rows, None, None]:
        encoding = _checked_encoding(self.path, self._form, self._format)
        with (
            open_stored(self.path) as (file, content),
            closing(
                read_rows(self.path, content, self._format, choose, encoding=encoding, quoted=self._form.quoted)
            ) as batches,
        ):
            for rows in batches:
                report(file.tell())
                yield rows
