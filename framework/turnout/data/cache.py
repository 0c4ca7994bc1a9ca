"""Work on data that is done once: by one process while the others wait, and again only if its input changes."""

import hashlib
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any

from turnout.base.errors import UserError
from turnout.base.locations import cache_folder
from turnout.base.locks import exclusive
from turnout.base.storage import reading, replacing, signature

_ALWAYS_HASHED_BYTES = 2**24

Write = Callable[[IO[bytes]], object]


def cached_file(original: Path, purpose: str, write: Write) -> Path:
    """A file in the cache that `write` derives from another. `purpose` names all else that decides its content."""
    return cache_entry(hash_of(original.resolve(), signature(original), purpose), write)


def cache_entry(key: str, write: Write) -> Path:
    """The file in the cache that has this key, which is written if there is none."""
    path = cache_folder("derived") / key
    if not path.exists():
        with lock(path):
            if not path.exists():
                _write_whole(path, write)
    return path


def _write_whole(path: Path, write: Write) -> None:
    try:
        with replacing(path) as draft, draft.open("wb") as file:
            write(file)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Set TURNOUT_CACHE to a folder with room.") from error


def lock(path: Path) -> AbstractContextManager[Any]:
    """Held by one process at a time. Its file is in the cache, so it leaves nothing at `path`."""
    return exclusive(cache_folder("locks") / hash_of(path.resolve()), math.inf)


def content_hash(path: Path, known: bytes | None = None) -> bytes:
    """A file's SHA-256. A large file's is remembered until the file is written again.

    The one who has just written the file gives its hash as `known`, so that nobody has to read it back.
    """

    def compute() -> bytes:
        with reading(path), path.open("rb") as file:
            return known or hashlib.file_digest(file, "sha256").digest()

    with reading(path):
        if path.stat().st_size <= _ALWAYS_HASHED_BYTES:
            return compute()
        return cached_file(path, "sha256", lambda file: file.write(compute())).read_bytes()


def hash_of(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]
