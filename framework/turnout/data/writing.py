"""Write a prepared folder. The manifest comes last, by renaming the file that marks the folder as unfinished."""

import hashlib
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from turnout.base.errors import UserError
from turnout.base.progress import progress
from turnout.base.storage import publish, signature, sync
from turnout.contracts.source import Documents, Ids
from turnout.contracts.tokenizer import DEFINITION, Tokenizer
from turnout.data.cache import content_hash
from turnout.data.chat.encoding import ConversationEncoder
from turnout.data.documents import Fragment
from turnout.data.encoding import Run, encode_documents
from turnout.data.prepared import EDGES, ENDS, MANIFEST, TEXT_VERSION, TOKENS, UNFINISHED, VERSION, Manifest

_Offsets = NDArray[np.int64]

_SYNCED_BYTES = 2**23
_RUN_TOKENS = 2**18
_ROW_COST = 16
"""What a row costs beside its ids, in ids, so that a run of tiny rows is bounded too."""


def write_prepared(
    folder: Path, inputs: Sequence[Documents], tokenizer: Tokenizer | None, identity: Callable[[], str]
) -> Manifest:
    """Write the documents into a folder that is new, empty or unfinished. The caller holds its lock.

    Text needs a tokenizer. `identity` gives the hash of the inputs, and is called once they have been read.
    """
    before = [signature(documents.path) for documents in inputs]
    conversational = any(documents.conversational for documents in inputs)
    with _unfinished(folder):
        with (
            _Output(folder / TOKENS) as tokens,
            _Output(folder / ENDS) as ends,
            _Output(folder / EDGES) if conversational else nullcontext() as edges,
        ):
            writer = _Writer(tokens, ends, edges, tokenizer)
            writer.write_all(inputs)
        if not writer.tokens:
            others = f", and so are the {len(inputs) - 1} other files" if len(inputs) > 1 else ""
            raise UserError(f"{inputs[0].path} is empty of text{others}. Give a file that has some.")
        if tokenizer is not None:
            tokenizer.save(folder)
        names = (os.fsencode(documents.path.name).decode(errors="replace") for documents in inputs)
        manifest = Manifest(
            version=VERSION if conversational else TEXT_VERSION,
            tokenizer=tokenizer.label if tokenizer else None,
            tokenizer_sha256=content_hash(folder / DEFINITION).hex() if tokenizer else None,
            dtype=writer.dtype.name,
            tokens=writer.tokens,
            files=len(inputs),
            documents=writer.documents,
            empty_documents=writer.seen - writer.documents,
            broken_documents=sum(documents.broken for documents in inputs),
            text_bytes=None if any(documents.tokenized for documents in inputs) else writer.text_bytes,
            sha256=content_hash(folder / TOKENS, tokens.hash.digest()).hex(),
            ends_sha256=content_hash(folder / ENDS, ends.hash.digest()).hex(),
            edges_sha256=content_hash(folder / EDGES, edges.hash.digest()).hex() if edges else None,
            inputs=identity(),
            parts=list(zip(names, writer.file_ends, strict=True)),
        )
        for documents, earlier in zip(inputs, before, strict=True):
            if signature(documents.path) != earlier:
                raise UserError(f"{documents.path} changed while it was being read. Try again once it is complete.")
        (folder / UNFINISHED).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
        for file in folder.iterdir():
            sync(file)
        publish(folder / UNFINISHED, folder / MANIFEST)
    return manifest


@contextmanager
def _unfinished(folder: Path) -> Iterator[None]:
    """Mark the folder, and take back all that was written if the work fails."""
    created, others = not folder.exists(), set(folder.glob("*"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / UNFINISHED).touch()
        yield
    except BaseException as error:
        with suppress(OSError):
            if created:
                shutil.rmtree(folder)
            # What an earlier attempt left behind stays marked as unfinished.
            for file in set(folder.glob("*")) - others:
                file.unlink()
        if isinstance(error, OSError):
            raise UserError(f"Cannot write {folder}: {error.strerror}. Make room, or use another folder.") from error
        raise


class _Output:
    """A file that is hashed as it is written, and goes to the disk meanwhile, so that the last sync is short."""

    def __init__(self, path: Path) -> None:
        self._file, self.hash = path.open("wb"), hashlib.sha256()
        self._disk, self._unsynced = ThreadPoolExecutor(1), 0
        self._syncing: Future[None] = self._disk.submit(lambda: None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        with self._file, self._disk:
            self._syncing.result()

    def write(self, array: Ids) -> None:
        self.hash.update(data := np.ascontiguousarray(array).data)
        self._unsynced += self._file.write(data)
        if self._unsynced >= _SYNCED_BYTES and self._syncing.done():
            self._syncing.result()
            self._syncing, self._unsynced = self._disk.submit(os.fsync, self._file.fileno()), 0


class _Writer:
    """Frames each document of text with the tokenizer's start and end, and leaves out those that are empty."""

    def __init__(self, tokens: _Output, ends: _Output, edges: _Output | None, tokenizer: Tokenizer | None) -> None:
        self._token_file, self._end_file, self._edge_file, self._tokenizer = tokens, ends, edges, tokenizer
        self._bound = tokenizer.vocab_size if tokenizer else 2**32
        self.dtype = np.min_scalar_type(self._bound - 1).newbyteorder("<")
        self.tokens = self.documents = self.text_bytes = self._last_end = 0
        self.seen = 0
        """The documents so far, with the empty ones."""
        self.file_ends: list[int] = []
        """The offset after each file's tokens."""
        self._read_bytes = 0

    def write_all(self, inputs: Sequence[Documents]) -> None:
        with progress("Tokenizing", sum(documents.size for documents in inputs)) as report:
            for (conversational, tokenized), group in groupby(inputs, attrgetter("conversational", "tokenized")):
                before = self.tokens
                (self._converse if conversational else self._copy if tokenized else self._tokenize)(list(group), report)
                if self._edge_file and not conversational:
                    self._edge_file.write(np.array([before, self.tokens], "<i8"))

    def _converse(self, inputs: Sequence[Documents], report: Callable[[int], None]) -> None:
        assert self._tokenizer is not None and self._edge_file is not None
        encoder = ConversationEncoder(self._tokenizer)
        for documents in inputs:
            for encoded in encoder.encode(row for row, _ in self._fragments(documents, report)):
                self._edge_file.write((self.tokens + encoded.label_edges).astype("<i8"))
                self._write(encoded.ids, encoded.ends, (), ())
                self.text_bytes += encoded.text_bytes
            self.file_ends.append(self.tokens)

    def _copy(self, inputs: Sequence[Documents], report: Callable[[int], None]) -> None:
        for documents in inputs:
            for ids, ends in _gathered(self._fragments(documents, report)):
                self._write(self._checked(ids, documents.path), ends, (), ())
            self.file_ends.append(self.tokens)

    def _tokenize(self, inputs: Sequence[Documents], report: Callable[[int], None]) -> None:
        """Many files share a batch, and the reading is ahead of the writing, so they are told apart by counting."""
        tokenizer, unwritten = self._tokenizer, deque[int]()
        assert tokenizer is not None

        def fragments(count: int) -> Iterator[Fragment]:
            for documents in inputs:
                for fragment in self._fragments(documents, report):
                    count, text = count + fragment[1], fragment[0]
                    self.text_bytes += len(text) if text.isascii() else len(text.encode())
                    yield fragment
                unwritten.append(count)

        end = () if tokenizer.end_of_document is None else (tokenizer.end_of_document,)
        for ids, ends in encode_documents(fragments(self.seen), tokenizer):
            before, offsets = self.seen, self._write(ids, ends, tokenizer.start, end)
            while unwritten and unwritten[0] <= self.seen:
                self.file_ends.append(int(offsets[unwritten.popleft() - before]))
        self.file_ends += [self.tokens] * len(unwritten)

    def _fragments(self, documents: Documents, report: Callable[[int], None]) -> Iterator[tuple[Any, bool]]:
        yield from documents.read(lambda done: report(self._read_bytes + done))
        self._read_bytes += documents.size
        report(self._read_bytes)

    def _checked(self, ids: Ids, path: Path) -> Ids:
        if len(wrong := ids[(ids < 0) | (ids >= self._bound)]):
            known = f"is outside the vocabulary of {self._bound:,}" if self._tokenizer else "is no token id"
            raise UserError(f"{path} has the id {wrong[0]}, which {known}. Check its field, dtype and tokenizer.")
        return ids

    def _write(self, ids: Ids, all_ends: _Offsets, start: tuple[int, ...], end: tuple[int, ...]) -> _Offsets:
        """Gives the offset after the last whole document before this run, and after each that ends in it."""
        begun = self.tokens - self._last_end
        filled = np.diff(all_ends, prepend=-begun) > 0
        ends = all_ends[filled]
        # A document gets its start with its first token, which may come in a later run.
        starts = ends if begun else np.append(0, ends)
        starts = starts[starts < len(ids)]
        tokens = ids.astype(self.dtype, copy=False)
        if len(places := np.concatenate([ends.repeat(len(end)), starts.repeat(len(start))])):
            tokens = np.insert(tokens, places, np.array(end * len(ends) + start * len(starts), self.dtype))
        offsets = self.tokens + ends + len(end) * np.arange(1, len(ends) + 1) + len(start) * starts.searchsorted(ends)
        self._token_file.write(tokens)
        self._end_file.write(offsets.astype("<i8"))
        reached = np.append(self._last_end, offsets)
        self.tokens, self._last_end = self.tokens + len(tokens), int(reached[-1])
        self.documents, self.seen = self.documents + len(ends), self.seen + len(all_ends)
        return reached[np.append(0, filled.cumsum())]


def _gathered(fragments: Iterable[tuple[Ids, bool]]) -> Iterator[Run]:
    """Ids that need no tokenizer, in runs."""
    arrays, ends, count = [], [], 0
    for ids, last in fragments:
        arrays.append(ids)
        count += len(ids)
        if last:
            ends.append(count)
        if count + _ROW_COST * len(arrays) >= _RUN_TOKENS:
            yield np.concatenate(arrays, dtype=np.int64, casting="unsafe"), np.array(ends, np.int64)
            arrays, ends, count = [], [], 0
    if arrays:
        yield np.concatenate(arrays, dtype=np.int64, casting="unsafe"), np.array(ends, np.int64)
