"""The prepared folder: a corpus as tokens, with its document ends and its tokenizer.

The manifest is written last, by renaming the file that marks the folder as unfinished.
"""

import hashlib
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError

from turnout.base.errors import UserError
from turnout.base.progress import progress
from turnout.base.storage import reading, signature
from turnout.contracts.source import TokenStream
from turnout.contracts.tokenizer import DEFINITION, FILES, Tokenizer
from turnout.data.documents import TextFormat, read_documents
from turnout.data.encoding import Run, encode_documents
from turnout.data.streams import TokenFile
from turnout.data.tokenizer import load_tokenizer

VERSION = 1
MANIFEST, UNFINISHED = "prepared.json", "prepared.unfinished"
_TOKENS, _ENDS = "tokens.raw", "document_ends.raw"
_CONTENTS = (_TOKENS, _ENDS, *FILES)


class _Versioned(BaseModel):
    version: int


class Manifest(_Versioned):
    """What a prepared folder holds."""

    tokenizer: str
    tokenizer_sha256: str
    dtype: Literal["uint8", "uint16", "uint32"]
    """Of the tokens, little-endian. Document ends are little-endian int64."""
    tokens: PositiveInt
    files: PositiveInt
    documents: PositiveInt
    empty_documents: NonNegativeInt
    """Those that had no tokens, and were left out."""
    sha256: str
    """Of the tokens."""
    inputs: str
    """A hash of the text, its format and the tokenizer: all that decides the content."""


def write_prepared(
    folder: Path, files: Sequence[Path], form: TextFormat, tokenizer: Tokenizer, inputs: str
) -> Manifest:
    """Tokenize the files into a folder that is new, empty or unfinished. The caller holds its lock."""
    before = [signature(file) for file in files]
    created = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / UNFINISHED).touch()
        with progress("Tokenizing", sum(file.stat().st_size for file in files)) as report:
            runs = encode_documents(read_documents(files, form, report), tokenizer)
            facts = _write_tokens(folder, runs, tokenizer)
        if not facts["tokens"]:
            others = f", and so are the {len(files) - 1} other files" if len(files) > 1 else ""
            raise UserError(f"{files[0]} is empty of text{others}. Give a file that has some.")
        for file, earlier in zip(files, before, strict=True):
            if signature(file) != earlier:
                raise UserError(f"{file} changed while it was being read. Try again once it is complete.")
        tokenizer.save(folder)
        facts["tokenizer_sha256"] = _definition_hash(tokenizer)
        manifest = Manifest(version=VERSION, tokenizer=tokenizer.label, files=len(files), inputs=inputs, **facts)
        (folder / UNFINISHED).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
        for name in (*_CONTENTS, UNFINISHED):
            with (folder / name).open("rb") as written:
                os.fsync(written.fileno())
        (folder / UNFINISHED).replace(folder / MANIFEST)
    except BaseException as error:
        with suppress(OSError):
            for name in (*_CONTENTS, UNFINISHED):
                (folder / name).unlink(missing_ok=True)
            if created:
                folder.rmdir()
        if isinstance(error, OSError):
            raise UserError(f"Cannot write {folder}: {error.strerror}. Make room, or use another folder.") from error
        raise
    return manifest


def _write_tokens(folder: Path, runs: Iterable[Run], tokenizer: Tokenizer) -> dict[str, Any]:
    dtype, marker = np.min_scalar_type(tokenizer.vocab_size - 1).newbyteorder("<"), tokenizer.end_of_document
    digest, written, last_end, documents, empty = hashlib.sha256(), 0, 0, 0, 0
    with (folder / _TOKENS).open("wb") as token_file, (folder / _ENDS).open("wb") as end_file:
        for ids, all_ends in runs:
            tokens, ends = ids.astype(dtype, copy=False), all_ends[np.diff(all_ends, prepend=last_end - written) > 0]
            if marker is not None:
                tokens, ends = np.insert(tokens, ends, marker), ends + np.arange(1, len(ends) + 1)
            digest.update(tokens.data)
            token_file.write(tokens.data)
            end_file.write((written + ends).astype("<i8").data)
            last_end = written + int(ends[-1]) if len(ends) else last_end
            written, documents, empty = written + len(tokens), documents + len(ends), empty + len(all_ends) - len(ends)
    facts = {"tokens": written, "documents": documents, "empty_documents": empty}
    return {"dtype": dtype.name, "sha256": digest.hexdigest(), **facts}


def _definition_hash(tokenizer: Tokenizer) -> str:
    return hashlib.sha256(tokenizer.definition.encode()).hexdigest()


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.exists() and (folder / UNFINISHED).exists():
        raise UserError(f"{folder} is incomplete: `turnout prepare` is still at work, or was stopped. Run it again.")
    with reading(path):
        text = path.read_bytes()
    try:
        if (version := _Versioned.model_validate_json(text).version) != VERSION:
            raise UserError(f"{folder} has format version {version}, and this Turnout reads {VERSION}. Upgrade it.")
        return Manifest.model_validate_json(text)
    except ValidationError as error:
        problem = error.errors()[0]
        reason = ": ".join([*map(str, problem["loc"]), problem["msg"]])
        raise UserError(f"{path} is damaged ({reason}). Copy or prepare the folder again.") from error


def open_prepared(folder: Path) -> TokenStream:
    """A prepared folder's tokens, with its tokenizer and document ends."""
    manifest = read_manifest(folder)
    stream = TokenFile(folder / _TOKENS, np.dtype(manifest.dtype).newbyteorder("<"), length=manifest.tokens)
    ends = TokenFile(folder / _ENDS, "<i8", length=manifest.documents).read(0, manifest.documents)
    if ends[-1] != manifest.tokens:
        raise UserError(f"{folder / _ENDS} is damaged. Copy or prepare the folder again.")
    if _definition_hash(tokenizer := load_tokenizer(folder)) != manifest.tokenizer_sha256:
        raise UserError(f"{folder / DEFINITION} is not the tokenizer that made these tokens. Prepare the folder again.")
    stream.name, stream.digest, stream.tokenizer = str(folder), manifest.sha256, tokenizer
    stream.document_ends = ends.astype(np.int64, copy=False)
    return stream
