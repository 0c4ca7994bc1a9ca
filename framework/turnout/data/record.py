"""What a checkpoint keeps about its data beyond the fingerprints, and the thread that gathers it while a run trains.

A fingerprint covers only samples of a very long stream. Such a stream is hashed whole here, a block at a time, and
each block's hash is remembered in the cache until one of the stream's files is written.
"""

import heapq
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from turnout.base.errors import UserError
from turnout.base.progress import progress
from turnout.base.storage import signature
from turnout.contracts.source import Ids, TokenStream
from turnout.data.cache import cache_entry, hash_of
from turnout.data.likeness import alike
from turnout.data.overlap import Stretch, parts_of, stretches
from turnout.data.span import Span, hash_ids
from turnout.data.streams import release_pages

BLOCK_TOKENS = 2**27
_STEP_TOKENS = 2**22
_STEPS_MAPPED = 4
_PATIENCE_SECONDS = 10
"""A save within this long of the first step waits for the hashing, so that a short launch has its hashes too."""
_MOST_FILES = 10_000
"""A checkpoint knows the longest of the files that it trained on, about this many of them."""


class _Stopped(Exception):
    pass


class WholeHash:
    """The hashes of a long stream's blocks, whatever format and dtype hold the tokens."""

    def __init__(self, stream: TokenStream, sampled: str) -> None:
        self.stream = stream
        self.stamp = hash_of([signature(file) for file in stream.files], sampled)
        """Changes whenever one of the files is written, moved or copied."""
        self.blocks: list[str] = []
        """Of as many blocks as have been hashed, from the first."""

    def extend(self, stop: threading.Event) -> None:
        while len(self.blocks) * BLOCK_TOKENS < self.stream.length:
            self.blocks.append(self._block(len(self.blocks), stop))

    def matches(self, saved: Mapping[str, Any]) -> bool:
        """Whether the tokens are those that a checkpoint saw. Files that have been touched since are read for that."""
        blocks = saved["blocks"]
        if saved["stamp"] != self.stamp:
            with progress("Checking the data", len(blocks), "blocks") as report:
                for number, block in enumerate(blocks):
                    if self._block(number, threading.Event()) != block:
                        return False
                    report(number + 1)
        self.blocks = list(blocks)
        return True

    def _block(self, number: int, stop: threading.Event) -> str:
        def steps() -> Iterator[Ids]:
            end = min((number + 1) * BLOCK_TOKENS, self.stream.length)
            for step, start in enumerate(range(number * BLOCK_TOKENS, end, _STEP_TOKENS), 1):
                if stop.is_set():
                    raise _Stopped
                yield self.stream.read(start, min(start + _STEP_TOKENS, end))
                if step % _STEPS_MAPPED == 0:
                    release_pages()
            # A write during the last step would otherwise be remembered under the old stamp.
            self.stream.read(end - 1, end)

        key = hash_of(self.stamp, BLOCK_TOKENS, number)
        return cache_entry(key, lambda file: file.write(hash_ids(steps()).encode())).read_text()


class Findings:
    """Which files a run trains on, and the whole hashes of its long streams, as far as these are known."""

    def __init__(self, train: Sequence[Span] = (), hashes: Mapping[str, WholeHash] | None = None) -> None:
        self._train, self._hashes = train, hashes or {}
        self._trained: list[str] = []
        self._inherited: list[str] = []
        self._thread: threading.Thread | None = None
        self._deadline = 0.0

    @contextmanager
    def gathering(self) -> Iterator[None]:
        stop = threading.Event()
        self._thread = threading.Thread(target=self._gather, args=(stop,), name="turnout-hashing", daemon=True)
        self._deadline = time.monotonic() + _PATIENCE_SECONDS
        self._thread.start()
        try:
            yield
        finally:
            self._wait()
            stop.set()

    def record(self) -> dict[str, Any]:
        self._wait()
        hashes = {key: {"stamp": whole.stamp, "blocks": list(whole.blocks)} for key, whole in self._hashes.items()}
        return {"trained": list(dict.fromkeys([*self._inherited, *self._trained])), "hashes": hashes}

    def inherit(self, record: Mapping[str, Any]) -> None:
        """A branch has trained on all that its parent had."""
        self._inherited = record.get("trained", [])

    def changed(self, record: Mapping[str, Any], key: str) -> TokenStream | None:
        """The first long stream of `data.train` or `data.val` that is not as a checkpoint's record has it."""
        if key == "data.train":
            self._trained = record.get("trained", [])
        for name, saved in record.get("hashes", {}).items():
            if name.startswith(key) and (whole := self._hashes.get(name)) and not whole.matches(saved):
                return whole.stream
        return None

    def _wait(self) -> None:
        if self._thread is not None:
            self._thread.join(max(0.0, self._deadline - time.monotonic()))

    def _gather(self, stop: threading.Event) -> None:
        # A file that cannot be read is for the loader to report, and a full cache must not end the run.
        with suppress(_Stopped, UserError, OSError):
            if not self._trained:
                lengths = (part.stop - part.start for span in self._train for part in parts_of(span.stream))
                found = stretches(self._train, set(heapq.nlargest(_MOST_FILES, lengths)))
                self._trained = [f"{stretch.key} {stretch.start} {stretch.stop}" for stretch in found]
            for whole in self._hashes.values():
                whole.extend(stop)


def trained_stretches(record: Mapping[str, Any]) -> Iterator[Stretch]:
    """What a checkpoint's record says that the run trained on."""
    for key, start, stop in map(str.split, record.get("trained", ())):
        yield Stretch("", key, int(start), int(stop))


def records_differ(one: Mapping[str, Any], other: Mapping[str, Any], split: str) -> bool:
    """Whether two checkpoints' records show other tokens for `train` or `val`. What one lacks shows nothing."""
    if not (one.get(split) and other.get(split)):
        return False
    if one.get("versions") or other.get("versions"):
        return not alike(one, other, split)
    ours, theirs = one.get("hashes", {}), other.get("hashes", {})
    shared = [name for name in ours.keys() & theirs.keys() if name.startswith(f"data.{split}")]
    pairs = (pair for name in shared for pair in zip(ours[name]["blocks"], theirs[name]["blocks"], strict=False))
    return one[split] != other[split] or any(block != same for block, same in pairs)
