"""The bytes of a remote file, as an array that fetches what is indexed."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from turnout.base.remote import RemotePath
from turnout.data.cache import hash_of
from turnout.data.pieces import PIECE_BYTES, Pieces

_MOST_CACHED_READ = 8 * PIECE_BYTES
"""A longer read is a pass over the file, which one request serves better."""


class RemoteBytes:
    """It takes a slice, an index or an array of indices."""

    def __init__(self, path: RemotePath, pieces: Pieces) -> None:
        self._file, self._pieces = path.opened(), pieces
        self._keys: dict[int, str] = {}

    def __len__(self) -> int:
        return int(self._file.status.st_size)

    def __getitem__(self, index: Any) -> NDArray[np.uint8]:
        if isinstance(index, slice):
            return np.frombuffer(self._file.read(*index.indices(len(self))[:2]), np.uint8)
        if not (places := np.asarray(index)).size:
            return np.empty(places.shape, np.uint8)
        return np.asarray(self[(first := int(places.min())) : int(places.max()) + 1][places - first])

    def sample(self, start: int, stop: int) -> NDArray[np.uint8]:
        """As a slice, for bytes whose neighbours are likely to be read too."""
        if self._pieces.in_ranges or stop - start > _MOST_CACHED_READ or start >= stop:
            return self[start:stop]
        numbers = range(start // PIECE_BYTES, (stop - 1) // PIECE_BYTES + 1)
        return np.frombuffer(b"".join([self._of_piece(number, start, stop) for number in numbers]), np.uint8)

    def _of_piece(self, number: int, start: int, stop: int) -> bytes:
        first = number * PIECE_BYTES
        if number not in self._keys:
            self._keys[number] = hash_of(str(self._file.path), self._file.status, PIECE_BYTES, number)
        inside = max(start - first, 0), min(stop - first, PIECE_BYTES)
        return self._pieces.read(self._keys[number], *inside, lambda: self._file.read(first, first + PIECE_BYTES))
