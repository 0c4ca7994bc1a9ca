"""Work on data that is done once: by one process while the others wait, and again only if its input changes."""

__lazy_modules__ = ["filelock"]

import hashlib
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any

from filelock import FileLock

from turnout.base.errors import UserError
from turnout.base.locations import cache_folder
from turnout.base.storage import reading, signature

_ALWAYS_HASHED_BYTES = 2**24


def cached_file(original: Path, purpose: str, write: Callable[[IO[bytes]], object]) -> Path:
    """A file in the cache that `write` derives from another. `purpose` names all else that decides its content."""
    path = cache_folder("derived") / hash_of(original.resolve(), signature(original), purpose)
    if not path.exists():
        with lock(path):
            if not path.exists():
                _write_whole(path, write)
    return path


def _write_whole(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Set TURNOUT_CACHE to a folder with room.") from error
    finally:
        partial.unlink(missing_ok=True)


def lock(path: Path) -> AbstractContextManager[Any]:
    """Held by one process at a time. Its file is in the cache, so it leaves nothing at `path`."""
    return FileLock(cache_folder("locks") / hash_of(path.resolve()))


def content_hash(path: Path) -> bytes:
    """A file's SHA-256. A large file's is remembered until the file is written again."""

    def compute() -> bytes:
        with reading(path), path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    with reading(path):
        if path.stat().st_size <= _ALWAYS_HASHED_BYTES:
            return compute()
        return cached_file(path, "sha256", lambda file: file.write(compute())).read_bytes()


def hash_of(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]
