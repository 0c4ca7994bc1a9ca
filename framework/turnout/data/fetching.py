"""The bytes of a remote file, as an array that fetches what is indexed."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from turnout.base.remote import RemotePath
from turnout.data.cache import hash_of
from turnout.data.pieces import LARGE_PIECE, Pieces


class RemoteBytes:
    """It takes a slice, an index or an array of indices."""

    def __init__(self, path: RemotePath, pieces: Pieces) -> None:
        self._file, self._pieces = path.opened(), pieces
        self._keys: dict[tuple[int, int], str] = {}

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
        # A long read is a pass over the file, which one request serves better.
        if not (size := self._pieces.size) or not 0 < stop - start <= LARGE_PIECE:
            return self[start:stop]
        firsts = range(start - start % size, stop, size)
        return np.frombuffer(b"".join([self._of_piece(first, size, start, stop) for first in firsts]), np.uint8)

    def _of_piece(self, first: int, size: int, start: int, stop: int) -> bytes:
        if (key := self._keys.get((first, size))) is None:
            key = self._keys[first, size] = hash_of(str(self._file.path), self._file.status, first, size)
        inside = max(start - first, 0), min(stop - first, size)
        return self._pieces.read(key, *inside, lambda: self._file.read(first, first + size))
