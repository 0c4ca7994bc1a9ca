"""Work on data that is done once: by one process while the others wait, and again only if its input changes."""

import hashlib
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import IO, Any

from turnout.contracts.source import TokenStream
from turnout.data.documents import TextFormat, suffixes
from turnout.data.files import reading, signature
from turnout.data.prepared import MANIFEST, UNFINISHED, VERSION, Manifest, open_prepared, read_manifest, write_prepared
from turnout.data.tokenizer import Tokenizer
from turnout.errors import UserError
from turnout.locations import cache_folder

_ALWAYS_HASHED_BYTES = 2**24


def cached_text(name: str, files: Sequence[Path], form: TextFormat, tokenizer: Tokenizer) -> TokenStream:
    """The tokens of text files, from a prepared folder in the cache that is named for their content."""
    inputs = _inputs_hash(files, form, tokenizer)
    folder = cache_folder("text") / inputs
    stream = _open_if_whole(folder)
    if stream is None:
        with _lock(folder):
            if (stream := _open_if_whole(folder)) is None:
                shutil.rmtree(folder, ignore_errors=True)
                write_prepared(folder, files, form, tokenizer, inputs)
                stream = open_prepared(folder)
    stream.name, stream.tokenizer = name, tokenizer
    if empty := read_manifest(folder).empty_documents:
        stream.notes = [f"{name}: left out {empty:,} empty document(s)."]
    return stream


def prepare_folder(folder: Path, files: Sequence[Path], form: TextFormat, tokenizer: Tokenizer) -> Manifest:
    """Prepare text files into a folder of the user's, unless it already holds them. Nothing is overwritten."""
    inputs = _inputs_hash(files, form, tokenizer)
    with _lock(folder):
        if (folder / MANIFEST).exists():
            if (manifest := read_manifest(folder)).inputs != inputs:
                raise UserError(f"{folder} holds other text or another tokenizer. Delete it, or choose another folder.")
            open_prepared(folder)
            return manifest
        with reading(folder):
            if folder.exists() and not (folder / UNFINISHED).exists() and (folder.is_file() or any(folder.iterdir())):
                raise UserError(f"{folder} exists and is not an empty folder. Choose another.")
        return write_prepared(folder, files, form, tokenizer, inputs)


def cached_file(original: Path, purpose: str, write: Callable[[IO[bytes]], object]) -> Path:
    """A file in the cache that `write` derives from another. `purpose` names all else that decides its content."""
    path = cache_folder("derived") / _hash(original.resolve(), signature(original), purpose)
    if not path.exists():
        with _lock(path):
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


def _open_if_whole(folder: Path) -> TokenStream | None:
    with suppress(UserError):
        return open_prepared(folder)
    return None


def _lock(path: Path) -> AbstractContextManager[Any]:
    from filelock import FileLock

    return FileLock(cache_folder("locks") / _hash(path.resolve()))


def _inputs_hash(files: Sequence[Path], form: TextFormat, tokenizer: Tokenizer) -> str:
    contents = [(_content_hash(file), suffixes(file)) for file in files]
    return _hash(VERSION, contents, form.field, form.encoding, tokenizer.definition, tokenizer.end_of_document)


def _content_hash(path: Path) -> bytes:
    def compute() -> bytes:
        with reading(path), path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    with reading(path):
        if path.stat().st_size <= _ALWAYS_HASHED_BYTES:
            return compute()
        return cached_file(path, "sha256", lambda file: file.write(compute())).read_bytes()


def _hash(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]
