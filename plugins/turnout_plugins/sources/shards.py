"""What the formats with one array of ids in each file share."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from turnout.api import (
    Auto,
    Claim,
    Concatenation,
    Deferred,
    FileSource,
    MappedFile,
    TokenFile,
    Tokenizer,
    TokenStream,
    UserError,
    cached_file,
    is_side_file,
    reading,
    signature,
)

Dtype = Literal["uint8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]
Ends = NDArray[np.int64]


class Shards(FileSource):
    """Files with certain suffixes, read end to end in the order of their names."""

    suffixes: ClassVar[tuple[str, ...]]

    dtype: Dtype | Auto = "auto"
    """Of the ids, where no header or index gives it."""

    @abstractmethod
    def open_file(self, path: Path, tokenizer: Tokenizer | None) -> TokenStream:
        """One of the files."""

    @classmethod
    def claim(cls, files: Sequence[Path]) -> Claim:
        return Claim.BY_SUFFIX if cls._own([file for file in files if not is_side_file(file)]) else Claim.NO

    @classmethod
    def _own(cls, files: Sequence[Path]) -> Sequence[Path]:
        return [file for file in files if file.suffix.lower() in cls.suffixes]

    def open(self, tokenizer: Tokenizer | None) -> TokenStream:
        # A recipe that names this source, or a dtype, may give it files with any suffix.
        selection = self.select(lambda files: self._own(files) or files)
        with reading(self.path):
            first, *others = selection.files
            parts = [model := self.open_file(first, tokenizer)]
            parts += [self._like(model, file, partial(self.open_file, file, tokenizer)) for file in others]
        indexed = [part for part in parts if isinstance(part, IndexedFile)]
        stream = _IndexedFiles(str(self.path), indexed) if indexed == parts else Concatenation(str(self.path), parts)
        stream.notes = selection.notes
        return stream

    @staticmethod
    def _like(model: TokenStream, path: Path, opening: Callable[[], TokenStream]) -> TokenStream:
        """A remote file is taken to have the first one's header and dtype, until it is read."""
        if model.remote and type(model) is TokenFile and path.suffix == model.files[0].suffix:
            length, spare = divmod(path.stat().st_size - model.header_bytes, model.dtype.itemsize)
            if length > 0 and not spare:
                return Deferred(path, length, opening)
        return opening()

    def agree(self, path: Path, stated: np.dtype[Any]) -> None:
        """Refuse a `dtype` that is not the one that a file's header or index states."""
        if self.dtype not in ("auto", stated.name):
            raise UserError(f"{path} says that its ids are {stated.name}, not {self.dtype}. Leave dtype at auto.")


class IndexedFile(TokenFile):
    """Ids with an index beside them, from which `read_ends` gives the offset after each document."""

    def __init__(self, path: Path, dtype: np.dtype[Any], length: int, index: Path, read_ends: Callable[[], Ends]):
        super().__init__(path, dtype, length=length)
        self.index, self.read_ends = index, read_ends


class _IndexedFiles(Concatenation):
    def __init__(self, name: str, parts: Sequence[IndexedFile]) -> None:
        super().__init__(name, parts)
        self._indexed = parts

    @cached_property
    def document_ends(self) -> Ends:  # type: ignore[override]
        """Only document masks need these. They are gathered once, into the cache, and mapped from there."""
        purpose = f"ends {[(signature(part.index), part.length) for part in self._indexed]}"
        return MappedFile(cached_file(self._indexed[0].index, purpose, self._write_ends)).bytes.view("<i8")

    def _write_ends(self, out: IO[bytes]) -> None:
        done = 0
        for part in self._indexed:
            ends = part.read_ends()
            if (np.diff(ends, prepend=0, append=part.length) < 0).any():
                raise UserError(f"{part.index} is damaged: its documents are out of order. Copy or write it again.")
            out.write((done + np.union1d(ends[ends > 0], [part.length])).astype("<i8").data)
            done += part.length
