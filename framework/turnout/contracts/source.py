"""A data source says whether it knows a path, and opens it as one stream of tokens. It knows nothing of samples."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from turnout.base.remote import RemotePath
from turnout.base.requests import from_cache_or_concurrently
from turnout.contracts.options import Options
from turnout.contracts.tokenizer import Tokenizer

Ids = NDArray[np.integer]
"""Token ids, in any integer dtype."""


class Part(NamedTuple):
    """The tokens of a stream that came from one file."""

    name: str
    start: int
    stop: int


class TokenStream(ABC):
    """Token ids that can be read at any offset, from any thread. The core checks them against the vocabulary."""

    name: str
    """For messages, such as the file's path."""
    length: int
    tokenizer: Tokenizer | None = None
    """The one that made these tokens, if that is known."""
    document_ends: NDArray[np.int64] | None = None
    """The offset after each document, rising, if these are stored beside the tokens."""
    label_edges: NDArray[np.int64] | None = None
    """For conversations: the offsets at which the loss turns on and off in turn, rising. It needs `document_ends`.

    The core then packs whole documents into samples. One whose first token has a loss is plain text.
    """
    text_bytes: int | None = None
    """The length in UTF-8 of the text that all the tokens were made from, if that is known."""
    digest: str = ""
    """A hash of all the tokens, if one is at hand. Without it, a very long stream is hashed while the run trains."""
    files: Sequence[Path] = ()
    """Those that the tokens are read from. While none of them is written, the tokens count as unchanged."""
    notes: Sequence[str] = ()
    """What the user should be told, such as files that were left out."""

    @abstractmethod
    def read(self, start: int, stop: int) -> Ids:
        """The tokens from `start` up to `stop`, where `0 <= start < stop <= length`."""

    def windows(self, starts: NDArray[np.int64], length: int) -> Ids:
        """(len(starts), length): the tokens from each of these offsets."""
        rows = np.empty((len(starts), length), np.int64)

        def fill(row: int) -> None:
            rows[row] = self.read(start := int(starts[row]), start + length)

        self.each(fill, range(len(starts)))
        return rows

    @property
    def remote(self) -> bool:
        """Whether reading it may wait for a store. Such a stream is never read whole to be checked."""
        return bool(self.files) and isinstance(self.files[0], RemotePath)

    def each(self, read: Callable[[int], None], items: range) -> None:
        """Call a function that reads this stream for each item, and many at once if it is remote."""
        if self.remote:
            from_cache_or_concurrently(read, items)
        else:
            for item in items:
                read(item)

    def locate(self, offset: int) -> str:
        """Where a token is stored, for messages."""
        return f"{self.name}, token {offset:,}"

    def parts(self) -> Sequence[Part]:
        """The files that it was made from, so that one that is also in the validation data is found."""
        return [Part(self.name, 0, self.length)]


class Documents(ABC):
    """The documents of one file, as text or as token ids, which the core turns into a stream."""

    path: Path
    options: Collection[str] = ()
    """The names of its source's options that bear on it. One that bears on no file is an error."""
    broken: int = 0
    """How many rows the last reading left out because they were not valid text."""

    @property
    @abstractmethod
    def tokenized(self) -> bool:
        """Whether `read` gives ids, which are then taken exactly as they are."""

    @property
    def conversational(self) -> bool:
        """Whether `read` gives whole `Conversation`s, with any text among them as whole documents."""
        return False

    @property
    def size(self) -> int:
        """In stored bytes, for showing progress."""
        return self.path.stat().st_size

    @abstractmethod
    def identity(self) -> object:
        """A value whose `repr` covers all that decides the documents, such as a hash of the file and the options."""

    @abstractmethod
    def read(self, report: Callable[[int], None]) -> Iterator[tuple[Any, bool]]:
        """Pieces of text or of ids, each with whether it ends a document. `report` hears how much of `size` is done."""


@dataclass(frozen=True)
class RawData:
    """What a source holds that is not yet a stream of tokens."""

    inputs: Sequence[Documents]
    notes: Sequence[str] = ()
    """What the user should be told, such as files that were left out."""


class Claim(IntEnum):
    """How sure a source is that some files are its kind. The surest one reads them."""

    NO = 0
    IF_ASKED = 1
    """It could try, if it alone has the options that were given, as a `dtype` asks for bare token ids."""
    POSSIBLE = 2
    """It could try, if no other knows better."""
    BY_SUFFIX = 3
    BY_INDEX = 4
    """A file among them describes the rest."""


class DataSource(Options):
    """The contract of the `source` kind. One that reads files declares the option `path: RecipePath`."""

    @classmethod
    def claim(cls, files: Sequence[Path]) -> Claim:
        """Judge the files that a path stands for, when the recipe names no source."""
        return Claim.NO

    def recorded_tokenizer(self) -> Tokenizer | None:
        """The tokenizer that the data names. Every source is asked before any is opened."""
        return None

    def documents(self) -> RawData | None:
        """Its data before tokenizing, if it has such. `turnout prepare` then reads that, in place of the stream."""
        return None

    @abstractmethod
    def open(self, tokenizer: Tokenizer | None) -> TokenStream:
        """The stream, given the run's tokenizer if it has one yet. Raises `UserError` for bad data.

        Every rank calls this at once, so guard any shared work with a file lock.
        """
