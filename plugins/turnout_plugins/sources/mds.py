"""MosaicML's MDS folders: an index.json, and the shards that it lists."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from turnout.api import (
    Claim,
    Concatenation,
    DataSource,
    RecipePath,
    Tokenizer,
    TokenStream,
    UserError,
    cached_file,
    decompressed,
    list_files,
    progress,
    reading,
    refuse_mixed_splits,
)
from turnout_plugins.sources.mds_shard import Column, PlainShard, find_rows
from turnout_plugins.sources.npy import open_npy

_INDEX = "index.json"
_UNPACKING_THREADS = min(os.cpu_count() or 1, 8)
_Size = Annotated[int, Field(ge=0, lt=2**32)]


class _File(BaseModel):
    basename: Annotated[str, Field(pattern=r"^[^\x00]+$", max_length=1024)]
    bytes: _Size


class _Shard(BaseModel):
    format: Literal["mds"]
    version: Literal[2]
    column_names: list[str]
    column_encodings: list[str]
    column_sizes: list[_Size | None]
    compression: str | None
    samples: _Size
    raw_data: _File
    zip_data: _File | None


class _Index(BaseModel):
    version: Literal[2]
    shards: list[_Shard]


class Mds(DataSource):
    """The rows of a column of tokens, end to end. A zstd shard's tokens are unpacked into the cache once."""

    path: RecipePath
    """The folder, or a folder or glob of such folders."""
    column: str = "tokens"
    """An integer `ndarray` column, or a `bytes` one."""
    dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] = "int64"
    """Of the ids in a `bytes` column, which does not say."""

    @classmethod
    def claim(cls, files: Sequence[Path]) -> Claim:
        shards = any(".mds" in file.suffixes for file in files)
        return Claim.BY_INDEX if shards or all(file.name == _INDEX for file in files) else Claim.NO

    def open(self, tokenizer: Tokenizer | None) -> TokenStream:
        found = {file for file in list_files(self.path) if file.name == _INDEX}
        # An index that was merged from those in its subfolders lists their shards too.
        indexes = sorted(file for file in found if not any(up / _INDEX in found for up in file.parents[1:]))
        if not indexes:
            raise UserError(f"{self.path} has no {_INDEX}. Name the folder that holds it and its shards.")
        refuse_mixed_splits(self.path, indexes)
        shards = [(index, shard) for index in indexes for shard in _read_index(index).shards if shard.samples]
        parts, done = [], 0
        with (
            progress("Opening shards", sum(shard.raw_data.bytes for _, shard in shards)) as report,
            ThreadPoolExecutor(_UNPACKING_THREADS) as pool,
        ):
            for (_, shard), part in zip(shards, pool.map(lambda pair: self._open_shard(*pair), shards), strict=True):
                parts.append(part)
                report(done := done + shard.raw_data.bytes)
        return Concatenation(str(self.path), parts)

    def _open_shard(self, index: Path, shard: _Shard) -> TokenStream:
        column, raw = self._find_column(index, shard), _beside(index, shard.raw_data)
        with reading(raw):
            # Streaming replaces a compressed shard with the plain one when it reads it.
            if shard.zip_data is None or raw.exists():
                return PlainShard(raw, shard.samples, column)
        if not (shard.compression or "").startswith("zstd"):
            raise UserError(f"{index}: the shards are compressed with {shard.compression}. Only zstd can be read.")
        packed = _beside(index, shard.zip_data)
        purpose = f"{column} {shard.samples} {shard.raw_data.bytes}"
        stream = open_npy(cached_file(packed, purpose, lambda out: _unpack(packed, shard, column, out)))
        stream.name = str(packed)
        return stream

    def _find_column(self, index: Path, shard: _Shard) -> Column:
        if not len(shard.column_names) == len(shard.column_encodings) == len(shard.column_sizes):
            raise UserError(f"{index} is damaged: its lists of columns differ in length. Copy or write it again.")
        if self.column not in shard.column_names:
            raise UserError(
                f"{index} has no column '{self.column}', only {', '.join(shard.column_names) or 'none'}. "
                "Name a column of token ids with {path: ..., column: ...}. Text must be tokenized first."
            )
        place = shard.column_names.index(self.column)
        encoding = shard.column_encodings[place]
        if (column := Column.of(place, shard.column_sizes, encoding, self.dtype)) is None:
            raise UserError(
                f"{index}: the column '{self.column}' has the encoding '{encoding}'. Only integer ndarray columns "
                "and bytes columns are read, and nothing is ever unpickled. Write it again as ndarray:int32."
            )
        return column


def _read_index(path: Path) -> _Index:
    with reading(path):
        text = path.read_bytes()
    try:
        return _Index.model_validate_json(text)
    except ValidationError as error:
        problem = error.errors()[0]
        reason = f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".removeprefix(": ")
        raise UserError(f"{path} is not the index of an MDS folder ({reason}). Copy or write it again.") from error


def _beside(index: Path, file: _File) -> Path:
    name = Path(file.basename)
    if name.is_absolute() or ".." in name.parts:
        raise UserError(f"{index} names the shard {name}, which is outside its folder. Write the index again.")
    return index.parent / name


def _unpack(path: Path, shard: _Shard, column: Column, out: IO[bytes]) -> None:
    """Write a compressed shard's tokens as a .npy file, in the narrowest dtype that holds them."""
    with reading(path), path.open("rb") as file, decompressed(path, file) as content:
        data = np.frombuffer(content.read(shard.raw_data.bytes + 1), np.uint8)
    rows = find_rows(str(path), data, shard.samples, column)
    ids = rows.read(data, 0, int(rows.bounds[-1])) if rows.bounds[-1] else data[:0]
    np.save(out, ids if ids.min(initial=0) < 0 else ids.astype(np.min_scalar_type(ids.max(initial=0))))
