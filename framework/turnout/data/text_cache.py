"""Raw data that a recipe names, as a prepared folder in the cache that is named for its content."""

import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from turnout.base.errors import UserError
from turnout.base.locations import cache_folder
from turnout.contracts.source import Documents, RawData, TokenStream
from turnout.contracts.tokenizer import Tokenizer
from turnout.data.cache import hash_of, lock
from turnout.data.documents import TextFormat, open_documents
from turnout.data.prepared import TEXT_VERSION, VERSION, open_prepared, read_manifest
from turnout.data.tokenizer import load_tokenizer
from turnout.data.writing import write_prepared


def cached_text(name: str, files: Sequence[Path], form: TextFormat, tokenizer: Tokenizer) -> TokenStream:
    """The tokens of these text files or tables."""
    return cached_documents(name, RawData([open_documents(file, form) for file in files]), tokenizer)


def cached_documents(name: str, raw: RawData, tokenizer: Tokenizer | None) -> TokenStream:
    """The tokens of some documents. Without a tokenizer, text is read as bytes."""
    tokenizer = tokenizer or load_tokenizer("bytes")
    identity = identity_of(raw.inputs, (documents.identity() for documents in raw.inputs), tokenizer)
    folder, names = cache_folder("text") / identity, [str(documents.path) for documents in raw.inputs]
    if (stream := _open_if_whole(folder, names)) is None:
        with lock(folder):
            if (stream := _open_if_whole(folder, names)) is None:
                shutil.rmtree(folder, ignore_errors=True)
                tokenized = all(documents.tokenized for documents in raw.inputs)
                write_prepared(folder, raw.inputs, None if tokenized else tokenizer, lambda: identity)
                stream = open_prepared(folder, names)
    stream.name, stream.tokenizer = name, stream.tokenizer and tokenizer
    stream.notes = [*raw.notes, *(f"{name}: left out {what}." for what in read_manifest(folder).left_out)]
    return stream


def identity_of(inputs: Sequence[Documents], identities: Iterable[object], tokenizer: Tokenizer | None) -> str:
    """A hash of all that decides a prepared folder's content, given the identity of each input."""
    common = list(identities), tokenizer and tokenizer.identity
    if tokenizer and any(documents.conversational for documents in inputs):
        return hash_of(VERSION, *common, tokenizer.chat_identity)
    return hash_of(TEXT_VERSION, *common)


def _open_if_whole(folder: Path, names: Sequence[str]) -> TokenStream | None:
    with suppress(UserError):
        return open_prepared(folder, names)
    return None
