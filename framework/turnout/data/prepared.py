"""The prepared folder: a corpus as tokens, with its document ends and its tokenizer."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError

from turnout.base.errors import UserError
from turnout.base.storage import reading
from turnout.contracts.source import Part, TokenStream
from turnout.contracts.tokenizer import DEFINITION
from turnout.data.cache import content_hash
from turnout.data.streams import TokenFile
from turnout.data.tokenizer import load_tokenizer

TEXT_VERSION, VERSION = 2, 3
"""Only conversations need version 3, which a reader of version 2 would take for plain text."""
MANIFEST, UNFINISHED = "prepared.json", "prepared.unfinished"
TOKENS, ENDS, EDGES = "tokens.raw", "document_ends.raw", "label_edges.raw"


class _Versioned(BaseModel):
    version: int


class Manifest(_Versioned):
    """What a prepared folder holds. Version 1 lacks the keys that have defaults."""

    tokenizer: str | None
    """None for ids that were copied from data that names no tokenizer."""
    tokenizer_sha256: str | None
    dtype: Literal["uint8", "uint16", "uint32"]
    """Of the tokens, little-endian. Document ends are little-endian int64."""
    tokens: PositiveInt
    files: PositiveInt
    documents: PositiveInt
    empty_documents: NonNegativeInt
    """Those that were null or had no tokens, and were left out."""
    broken_documents: NonNegativeInt = 0
    """Those that were not valid Unicode, and were left out."""
    text_bytes: NonNegativeInt | None = None
    """The length of the text in UTF-8, unless some of the input was token ids."""
    sha256: str
    """Of the tokens."""
    ends_sha256: str | None = None
    edges_sha256: str | None = None
    """Of the offsets at which the loss turns on and off, if the folder holds conversations."""
    inputs: str
    """A hash of the text, its format and the tokenizer: all that decides the content."""
    parts: list[tuple[str, NonNegativeInt]] = []
    """The name of each file that it was made from, and the offset after that file's tokens."""

    @property
    def left_out(self) -> list[str]:
        """The documents that were left out, in words."""
        counts = {"empty document(s)": self.empty_documents, "row(s) that are not valid text": self.broken_documents}
        return [f"{count:,} {what}" for what, count in counts.items() if count]


class _PreparedTokens(TokenFile):
    def __init__(self, folder: Path, manifest: Manifest, names: Sequence[str]) -> None:
        super().__init__(folder / TOKENS, np.dtype(manifest.dtype).newbyteorder("<"), length=manifest.tokens)
        self.name, self.digest, self._names = str(folder), manifest.sha256, names
        self._bounds = [0, *(stop for _, stop in manifest.parts)]

        self._ends = TokenFile(folder / ENDS, "<i8", length=manifest.documents)

    @cached_property
    def document_ends(self) -> NDArray[np.int64]:  # type: ignore[override]
        """In a bucket, these are fetched only for a run that needs them."""
        ends = self._ends.read(0, self._ends.length)
        if ends[-1] != self.length:
            raise UserError(f"{self._ends.name} is damaged. Copy or prepare the folder again.")
        return ends.astype(np.int64, copy=False)

    def parts(self) -> Sequence[Part]:
        parts = [Part(name, *span) for name, span in zip(self._names, pairwise(self._bounds), strict=True)]
        return parts or super().parts()


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.exists() and (folder / UNFINISHED).exists():
        raise UserError(f"{folder} is incomplete: `turnout prepare` is still at work, or was stopped. Run it again.")
    with reading(path):
        text = path.read_bytes()
    try:
        if not 1 <= (version := _Versioned.model_validate_json(text).version) <= VERSION:
            raise UserError(f"{folder} has format version {version}, and this Turnout reads {VERSION}. Upgrade it.")
        return Manifest.model_validate_json(text)
    except ValidationError as error:
        problem = error.errors()[0]
        reason = ": ".join([*map(str, problem["loc"]), problem["msg"]])
        raise UserError(f"{path} is damaged ({reason}). Copy or prepare the folder again.") from error


def open_prepared(folder: Path, names: Sequence[str] | None = None) -> TokenStream:
    """A prepared folder's tokens, with its tokenizer and document ends. Local ones are checked against their hash.

    `names` are those of the files that it was made from, where the caller knows them better than the folder does.
    """
    manifest = read_manifest(folder)
    stream = _PreparedTokens(folder, manifest, names or [f"{name} in {folder}" for name, _ in manifest.parts])
    hashes = {TOKENS: manifest.sha256, ENDS: manifest.ends_sha256, EDGES: manifest.edges_sha256}
    for name, expected in hashes.items() if not stream.remote and len(stream.document_ends) else ():
        if expected is not None and content_hash(folder / name).hex() != expected:
            raise UserError(
                f"{folder / name} is damaged: its hash differs from the one in {MANIFEST}. "
                "Copy or prepare the folder again."
            )
    if manifest.tokenizer is not None:
        stream.tokenizer = load_tokenizer(folder)
        if content_hash(folder / DEFINITION).hex() != manifest.tokenizer_sha256:
            raise UserError(
                f"{folder / DEFINITION} is not the tokenizer that made these tokens. Prepare the folder again."
            )
    if manifest.edges_sha256 is not None:
        with reading(folder / EDGES):
            stream.label_edges = np.frombuffer((folder / EDGES).read_bytes(), "<i8").astype(np.int64, copy=False)
    stream.text_bytes = manifest.text_bytes
    return stream
