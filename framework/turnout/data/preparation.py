"""Text files to a prepared folder: one that the user names, or one in the cache for a recipe that names raw text."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from turnout.base.errors import UserError
from turnout.base.locations import cache_folder
from turnout.base.storage import reading
from turnout.contracts.source import TokenStream
from turnout.contracts.tokenizer import Tokenizer
from turnout.data.cache import content_hash, hash_of, lock
from turnout.data.compressed import suffixes
from turnout.data.documents import TextFormat
from turnout.data.files import list_files, refuse_mixed_splits
from turnout.data.prepared import MANIFEST, UNFINISHED, VERSION, Manifest, open_prepared, read_manifest, write_prepared
from turnout.data.tokenizer import load_tokenizer


def prepare_text(inputs: Sequence[str | Path], out: str | Path, tokenizer: str, field: str, encoding: str) -> Manifest:
    try:
        form = TextFormat(field=field, encoding=encoding)
    except ValidationError as error:
        raise UserError(f"There is no text encoding called '{encoding}'. Try utf-8, utf-16 or cp1252.") from error
    folder = Path(out).expanduser()
    files, loaded = _input_files(inputs, folder), load_tokenizer(tokenizer)
    identity = _identity(files, form, loaded)
    with lock(folder), reading(folder):
        if (folder / MANIFEST).exists():
            if (manifest := read_manifest(folder)).inputs != identity:
                raise UserError(f"{folder} holds other text or another tokenizer. Delete it, or choose another folder.")
            open_prepared(folder)
            return manifest
        if folder.exists() and not (folder / UNFINISHED).exists() and (folder.is_file() or any(folder.iterdir())):
            raise UserError(f"{folder} exists and is not an empty folder. Choose another.")
        return write_prepared(folder, files, form, loaded, identity)


def _input_files(inputs: Sequence[str | Path], out: Path) -> list[Path]:
    """Each file once, in the order given. The output may lie inside an input folder, and is no part of it."""
    files: dict[Path, Path] = {}
    for path in (Path(given).expanduser() for given in inputs):
        found = list_files(path)
        refuse_mixed_splits(path, found)
        files |= {real: file for file in found if (real := file.resolve()) not in files}
    own = out.resolve()
    if not files:
        raise UserError("There is nothing to prepare. Name a file, a folder or a glob.")
    if not (outside := [file for real, file in files.items() if real.parent != own]):
        raise UserError(f"{out} holds the input itself. Choose another folder to write.")
    return outside


def cached_text(name: str, files: Sequence[Path], form: TextFormat, tokenizer: Tokenizer) -> TokenStream:
    """The tokens of text files, from a prepared folder in the cache that is named for their content."""
    identity = _identity(files, form, tokenizer)
    folder = cache_folder("text") / identity
    if (stream := _open_if_whole(folder)) is None:
        with lock(folder):
            if (stream := _open_if_whole(folder)) is None:
                shutil.rmtree(folder, ignore_errors=True)
                write_prepared(folder, files, form, tokenizer, identity)
                stream = open_prepared(folder)
    stream.name, stream.tokenizer = name, tokenizer
    if empty := read_manifest(folder).empty_documents:
        stream.notes = [f"{name}: left out {empty:,} empty document(s)."]
    return stream


def _open_if_whole(folder: Path) -> TokenStream | None:
    with suppress(UserError):
        return open_prepared(folder)
    return None


def _identity(files: Sequence[Path], form: TextFormat, tokenizer: Tokenizer) -> str:
    """A hash of all that decides a prepared folder's content."""
    contents = [(content_hash(file), suffixes(file)) for file in files]
    return hash_of(VERSION, contents, form.field, form.encoding, tokenizer.definition, tokenizer.end_of_document)
