"""A data source says whether it knows a path, and opens it as one stream of tokens. It knows nothing of samples."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from turnout.contracts.options import Options
from turnout.contracts.tokenizer import Tokenizer

Ids = NDArray[np.integer]
"""Token ids, in any integer dtype."""


class TokenStream(ABC):
    """Token ids that can be read at any offset, from any thread. The core checks them against the vocabulary."""

    name: str
    """For messages, such as the file's path."""
    length: int
    tokenizer: Tokenizer | None = None
    """The one that made these tokens, if that is known."""
    document_ends: NDArray[np.int64] | None = None
    """The offset after each document, rising, if these are stored beside the tokens."""
    digest: str = ""
    """A hash of all the tokens, if one is at hand. Without it, a very long stream is known by samples of it."""
    notes: Sequence[str] = ()
    """What the user should be told, such as files that were left out."""

    @abstractmethod
    def read(self, start: int, stop: int) -> Ids:
        """The tokens from `start` up to `stop`, where `0 <= start < stop <= length`."""

    def windows(self, starts: NDArray[np.int64], length: int) -> Ids:
        """(len(starts), length): the tokens from each of these offsets."""
        rows = np.empty((len(starts), length), np.int64)
        for row, start in zip(rows, starts.tolist(), strict=True):
            row[:] = self.read(start, start + length)
        return rows

    def locate(self, offset: int) -> str:
        """Where a token is stored, for messages."""
        return f"{self.name}, token {offset:,}"


class Claim(IntEnum):
    """How sure a source is that some files are its kind. The surest one reads them."""

    NO = 0
    POSSIBLE = 1
    """It could try, if no other knows better."""
    BY_SUFFIX = 2
    BY_INDEX = 3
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

    @abstractmethod
    def open(self, tokenizer: Tokenizer | None) -> TokenStream:
        """The stream, given the run's tokenizer if it has one yet. Raises `UserError` for bad data.

        Every rank calls this at once, so guard any shared work with a file lock.
        """
