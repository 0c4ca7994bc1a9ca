"""The index.json of an MDS folder, and the shards that it lists."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from turnout.api import MappedFile, UserError, decompressed, reading
from turnout_plugins.sources.mds_shard import Bytes

INDEX = "index.json"
_Size = Annotated[int, Field(ge=0, lt=2**32)]


class _File(BaseModel):
    basename: Annotated[str, Field(pattern=r"^[^\x00]+$", max_length=1024)]
    bytes: _Size


class _Entry(BaseModel):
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
    shards: list[_Entry]


@dataclass(frozen=True)
class Shard:
    index: Path
    entry: _Entry

    @cached_property
    def path(self) -> Path:
        """Streaming replaces a compressed shard with the plain one when it reads it."""
        plain = self._beside(self.entry.raw_data)
        with reading(plain):
            if self.entry.zip_data is None or plain.exists():
                return plain
        if (compression := str(self.entry.compression).partition(":")[0]) not in ("zstd", "gz", "bz2"):
            raise UserError(f"{self.index}: the shards are compressed with {compression}. Write them with zstd.")
        return self._beside(self.entry.zip_data)

    @property
    def compressed(self) -> bool:
        return self.path != self._beside(self.entry.raw_data)

    def content(self) -> Bytes:
        """All of the plain shard."""
        if not self.compressed:
            return MappedFile(self.path).bytes[:]
        with reading(self.path), self.path.open("rb") as file, decompressed(self.path, file) as content:
            return np.frombuffer(content.read(self.entry.raw_data.bytes + 1), np.uint8)

    def _beside(self, file: _File) -> Path:
        name = Path(file.basename)
        if name.is_absolute() or ".." in name.parts:
            raise UserError(f"{self.index} names the shard {name}, which is outside its folder. Write the index again.")
        return self.index.parent / name


def read_shards(index: Path) -> list[Shard]:
    """Those that have rows."""
    with reading(index):
        text = index.read_bytes()
    try:
        entries = _Index.model_validate_json(text).shards
    except ValidationError as error:
        problem = error.errors()[0]
        reason = f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".removeprefix(": ")
        raise UserError(f"{index} is not the index of an MDS folder ({reason}). Copy or write it again.") from error
    if not all(len(entry.column_names) == len(entry.column_encodings) == len(entry.column_sizes) for entry in entries):
        raise UserError(f"{index} is damaged: its lists of columns differ in length. Copy or write it again.")
    return [Shard(index, entry) for entry in entries if entry.samples]
