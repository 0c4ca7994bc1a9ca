"""Writing checkpoints in the background. One appears whole or not at all."""

import os
import shutil
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, cast

import torch
import torch.distributed as dist

from turnout.base.collective import gathered_on_first_rank, on_first_rank
from turnout.base.errors import RunError, UserError
from turnout.checkpoints.format import (
    CARRIED,
    FORMAT,
    INDEX,
    STATE,
    TOKENIZER,
    Manifest,
    State,
    checkpoint_name,
    digests,
)
from turnout.checkpoints.pruning import Retention, prune
from turnout.checkpoints.shards import Index, Region, write_shards
from turnout.checkpoints.store import CheckpointStore
from turnout.contracts.tokenizer import Tokenizer
from turnout.contracts.weight import Weight


@dataclass(frozen=True)
class Snapshot:
    """One rank's part of a checkpoint, in host memory."""

    state: State
    shards: list[Weight]

    @classmethod
    def take(cls, state: State, shards: Sequence[Weight], *, copy: bool) -> Self:
        """Shards on the CPU need no `copy` if nothing will change them again."""
        owned = (shard for shard in shards if shard.owned and shard.values.numel())
        form = torch.contiguous_format
        return cls(
            state, [replace(s, values=s.values.to("cpu", copy=copy, memory_format=form).contiguous()) for s in owned]
        )


@dataclass(frozen=True)
class _Written:
    """What one rank has put into a draft."""

    draft: str
    digests: dict[str, str | list[str]]
    regions: dict[str, dict[str, Region]]


class Saver:
    """Saves one checkpoint at a time. All ranks make one and save the same steps, and a save fails on all or none."""

    def __init__(
        self,
        store: CheckpointStore,
        rank: int,
        tokenizer: Tokenizer | None,
        carried: Mapping[str, bytes],
        may_write: Callable[[], bool] = lambda: True,
    ) -> None:
        self.store = store
        self.warnings: list[str] = []
        """From pruning, each once."""
        self._rank, self._tokenizer, self._carried, self._may_write = rank, tokenizer, carried, may_write
        # The writing thread has a group of its own, as its collectives interleave with the steps' in no fixed order.
        self._group = cast(dist.ProcessGroup, dist.new_group(backend="gloo")) if dist.is_initialized() else None
        # A straggler from a launch that was killed must not write into this one's checkpoint.
        self._launch = on_first_rank(lambda: os.urandom(4).hex())
        self._thread, self._turn = ThreadPoolExecutor(1, "checkpoint"), threading.Lock()
        self._step: int | None = None
        self._save: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # After an error, the thread may be waiting for a rank that is gone.
        self._thread.shutdown(wait=kind is None)

    def save(self, step: int, take: Callable[[], Snapshot]) -> None:
        """Start to save a step, unless that has been done. Training waits for the save before, and for `take`."""
        with self._turn:
            self.wait()
            if step == self._step:
                return
            try:
                snapshot: Snapshot | str = take()
            except Exception as error:  # The other ranks expect to hear from this one.
                snapshot = _describe(error)
            self._step, self._save = step, self._thread.submit(self._write, checkpoint_name(step), snapshot)

    def wait(self) -> None:
        """Return when the save in progress is on disk, or raise its error, once."""
        if (save := self._save) is not None and (error := save.exception()) is not None:
            self._step = self._save = None
            raise error

    @property
    def writing(self) -> bool:
        return (save := self._save) is not None and not save.done()

    def prune(self, retention: Retention) -> Future[None]:
        """Start to remove the checkpoints that are no longer needed. It never fails the run."""

        def run() -> None:
            try:
                found = list(prune(self.store, retention)) if self._rank == 0 and self._may_write() else []
            except Exception as error:
                found = [f"Warning: could not prune {self.store.checkpoints}: {_describe(error)}. The run goes on."]
            self.warnings += [text for text in found if text not in self.warnings]

        return self._thread.submit(run)

    def _write(self, name: str, snapshot: Snapshot | str) -> None:
        draft = self.store.draft(f"{name}-{self._launch}")
        obstacle = on_first_rank(lambda: self._make_way(name), self._group)
        try:
            written = obstacle or (snapshot if isinstance(snapshot, str) else self._write_files(draft, name, snapshot))
        except Exception as error:
            written = _describe(error)
        if isinstance(snapshot, Snapshot):
            snapshot.shards.clear()
        results = gathered_on_first_rank(written, self._group)
        if failure := on_first_rank(lambda: self._commit(draft, name, results), self._group):
            raise RunError(f"Could not save {self.store.checkpoints / name}: {failure}. Earlier checkpoints are kept.")

    def _make_way(self, name: str) -> str | None:
        """Returns what went wrong, if anything did."""
        try:
            self.store.require(self._may_write)
            self.store.make_way(name)
        except Exception as error:
            return _describe(error)
        return None

    def _write_files(self, draft: Path, checkpoint: str, snapshot: Snapshot) -> _Written:
        draft.mkdir(parents=True, exist_ok=True)
        file = draft / f"rank-{self._rank:05d}.safetensors"
        regions, paths = write_shards(file, snapshot.shards), [file]
        # The library makes its file private, where a run's other files follow the umask.
        file.chmod(draft.stat().st_mode & 0o666)
        if self._rank == 0:
            carried = {f"{CARRIED}/{name}": content for name, content in self._carried.items()}
            for name, content in {STATE: snapshot.state.to_json().encode(), **carried}.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).write_bytes(content)
                paths.append(draft / name)
            if self._tokenizer is not None:
                (draft / TOKENIZER).mkdir()
                self._tokenizer.save(draft / TOKENIZER)
                paths += filter(Path.is_file, (draft / TOKENIZER).rglob("[!.]*"))
        return _Written(draft.name, self._sealed(draft, checkpoint, paths), {file.name: regions})

    def _commit(self, draft: Path, name: str, results: Sequence[_Written | str]) -> str | None:
        """On rank 0, once all ranks have written. Returns what went wrong, if anything did."""
        try:
            files: dict[str, str | list[str]] = {}
            regions: dict[str, dict[str, Region]] = {}
            for result in results:
                if isinstance(result, str):
                    raise RunError(result)
                if result.draft != draft.name:
                    raise RunError("the ranks hold different steps")
                files |= result.digests
                regions |= result.regions
            self.store.require(self._may_write)
            (draft / INDEX).write_text(Index.of(regions).model_dump_json(), encoding="utf-8")
            files |= self._sealed(draft, name, [draft / INDEX])
            self.store.commit(draft, name, Manifest(format=FORMAT, files=files), self._may_write)
        except Exception as error:
            shutil.rmtree(draft, ignore_errors=True)
            return _describe(error)
        return None

    def _sealed(self, draft: Path, name: str, paths: Sequence[Path]) -> dict[str, str | list[str]]:
        """Store files for good, and return their entries in the manifest."""
        entries = {path.relative_to(draft).as_posix(): digests(path) for path in paths}
        self.store.seal(draft, name, paths)
        return entries


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, OSError | RunError | UserError) else f"{type(error).__name__}: {error}"
