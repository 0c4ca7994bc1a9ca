"""MosaicML's MDS folders, with a column of token ids or of text."""

import os
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import numpy as np

from turnout.api import (
    Choose,
    Claim,
    Concatenation,
    Deferred,
    FileSource,
    RawData,
    RowDocuments,
    Rows,
    Tokenizer,
    TokenStream,
    UserError,
    cached_documents,
    content_hash,
    list_files,
    progress,
    reading,
    release_pages,
)
from turnout_plugins.sources.mds_index import INDEX, Shard, read_shards
from turnout_plugins.sources.mds_shard import Column, PackedShard, PlainShard, find_cells

_UNPACKING_THREADS = min(os.cpu_count() or 1, 8)
_USUAL_COLUMNS = ("tokens", "input_ids", "token_ids", "text")
_BATCH_ROWS = 256


class Mds(FileSource):
    """A column of tokens, with its rows end to end, or a column of text, with a document in each row."""

    column: str | None = None
    """An integer `ndarray` column, a `bytes` one or a `str` one. By default `tokens`, `input_ids` or `text`."""
    field: str | None = None
    """Another name for `column`, as the other tabular formats have it."""
    dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] = "int64"
    """Of the ids in a `bytes` column, which does not say."""

    @classmethod
    def claim(cls, files: Sequence[Path]) -> Claim:
        shards = any(".mds" in file.suffixes for file in files)
        return Claim.BY_INDEX if shards or all(file.name == INDEX for file in files) else Claim.NO

    def documents(self) -> RawData | None:
        if not any(texts := [self._holds_text(shard) for shard in self._shards]):
            return None
        if not all(texts):
            raise UserError(f"Some shards of {self.path} hold text and others token ids. List them as two sources.")
        inputs = [_TextShard(shard, self._name(shard), self._column(shard)) for shard in self._shards]
        return RawData(inputs, self._notes())

    def open(self, tokenizer: Tokenizer | None) -> TokenStream:
        if (raw := self.documents()) is not None:
            return cached_documents(str(self.path), raw, tokenizer)
        if not self._shards:
            return Concatenation(str(self.path), [])
        model, (first, *others) = self._open_shard(self._shards[0]), self._shards
        parts: list[TokenStream] = [model]
        done, context = first.entry.raw_data.bytes, copy_context()
        with (
            progress("Opening shards", sum(shard.entry.raw_data.bytes for shard in self._shards)) as report,
            ThreadPoolExecutor(_UNPACKING_THREADS) as pool,
        ):
            opened = pool.map(lambda shard: context.copy().run(self._like, model, shard), others)
            for shard, part in zip(others, opened, strict=True):
                parts.append(part)
                report(done := done + shard.entry.raw_data.bytes)
        stream = Concatenation(str(self.path), parts)
        stream.notes = self._notes()
        return stream

    def _notes(self) -> list[str]:
        return self.left_out([f for f in list_files(self.path) if f.name != INDEX and ".mds" not in f.suffixes])

    @cached_property
    def _shards(self) -> list[Shard]:
        found = {file for file in list_files(self.path) if file.name == INDEX}
        # An index that was merged from those in its subfolders lists their shards too.
        indexes = sorted(file for file in found if not any(up / INDEX in found for up in file.parents[1:]))
        if not indexes:
            raise UserError(f"{self.path} has no {INDEX}. Name the folder that holds it and its shards.")
        shards = {shard.path: shard for index in indexes for shard in read_shards(index)}
        return [shards[path] for path in self.of_split(list(shards))]

    def _like(self, model: PlainShard | PackedShard, shard: Shard) -> TokenStream:
        """A shard that is costly to open waits until it is read, if its size shows that it has the first one's rows."""
        entry, alike = shard.entry, self._column(shard) == self._column(self._shards[0])
        length = model.uniform.tokens(entry.samples, entry.raw_data.bytes) if model.uniform and alike else None
        if length is None or not (model.remote or shard.compressed):
            return self._open_shard(shard)
        with reading(shard.path):
            shard.path.stat()  # One that is missing shows now.
        return Deferred(shard.path, length, partial(self._open_shard, shard))

    def _open_shard(self, shard: Shard) -> PlainShard | PackedShard:
        column = self._column(shard)
        if not shard.compressed:
            return PlainShard(shard.path, shard.entry.samples, column)
        return PackedShard(shard.path, shard.entry.samples, column, shard.content)

    def _name(self, shard: Shard) -> str:
        if self.column and self.field:
            raise UserError("`field` is another name for `column`. Give one of them.")
        names = shard.entry.column_names
        name = self.column or self.field or next((name for name in _USUAL_COLUMNS if name in names), "tokens")
        if name not in names:
            raise UserError(
                f"{shard.index} has no column '{name}', only {', '.join(names) or 'none'}. "
                "Name a column of token ids or of text with {path: ..., column: ...}, or with --field."
            )
        return name

    def _encoding(self, shard: Shard) -> str:
        name = self._name(shard)
        encoding = shard.entry.column_encodings[shard.entry.column_names.index(name)]
        typed = "dtype" in self.model_fields_set
        if typed and encoding != "bytes" and encoding.split(":")[1:2] != [self.dtype]:
            raise UserError(f"`dtype` does not apply to the column '{name}' of {shard.index}, which is {encoding}.")
        return "str" if (name, encoding, typed) == ("text", "bytes", False) else encoding

    def _holds_text(self, shard: Shard) -> bool:
        return self._encoding(shard) == "str"

    def _column(self, shard: Shard) -> Column:
        name, encoding, entry = self._name(shard), self._encoding(shard), shard.entry
        if (column := Column.of(entry.column_names.index(name), entry.column_sizes, encoding, self.dtype)) is None:
            raise UserError(
                f"{shard.index}: the column '{name}' has the encoding '{encoding}'. Only str, bytes and integer "
                "ndarray columns are read, and nothing is ever unpickled. Write it again as ndarray:int32."
            )
        return column


class _TextShard(RowDocuments):
    options = ("column", "field")
    tokenized = False

    def __init__(self, shard: Shard, name: str, column: Column) -> None:
        self.path, self._shard, self._name, self._column = shard.path, shard, name, column

    def identity(self) -> object:
        return content_hash(self.path), self._column, self._shard.entry.samples

    def rows(self, choose: Choose, report: Callable[[int], None]) -> Generator[Rows, None, None]:
        data, count = self._shard.content(), self._shard.entry.samples
        cells = find_cells(str(self.path), data, count, self._column)
        starts, stops, view = cells.offsets, cells.offsets + np.diff(cells.bounds), data.data
        for first in range(0, count, _BATCH_ROWS):
            some = slice(first, first + _BATCH_ROWS)
            spans = zip(starts[some].tolist(), stops[some].tolist(), strict=True)
            column = [bytes(view[start:stop]) for start, stop in spans]
            yield Rows(self.path, range(1, count + 1)[some], {self._name: column}, lines=False)
        release_pages()
