"""Writing checkpoints in the background. One appears whole or not at all, and older ones go only afterwards."""

import os
import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Self, cast

import torch
import torch.distributed as dist
from safetensors import SafetensorError

from turnout.base.collective import from_all_ranks, on_first_rank
from turnout.base.errors import RunError
from turnout.base.storage import sync
from turnout.checkpoints.format import (
    CARRIED,
    FORMAT,
    MANIFEST,
    STATE,
    TOKENIZER,
    Manifest,
    State,
    checkpoint_name,
    digest,
    list_checkpoints,
)
from turnout.checkpoints.shards import write_boxes
from turnout.checkpoints.store import METRICS, CheckpointStore
from turnout.contracts.tokenizer import Tokenizer
from turnout.contracts.weight import Weight


class Saver:
    """Saves one checkpoint at a time. All ranks make one, and call `save` at the same steps."""

    def __init__(
        self, folder: CheckpointStore, rank: int, keep: int, tokenizer: Tokenizer | None, carried: Mapping[str, bytes]
    ) -> None:
        self._carried = carried
        self._folder, self._rank, self._keep, self._tokenizer = folder, rank, keep, tokenizer
        # The writing thread has a group of its own, as its collectives interleave with the steps' in no fixed order.
        self._group = cast(dist.ProcessGroup, dist.new_group(backend="gloo")) if dist.is_initialized() else None
        # A straggler from a launch that was killed must not write into this one's checkpoint.
        self._launch = on_first_rank(lambda: os.urandom(4).hex())
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._save: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._thread.shutdown()
        if kind is None:
            self.wait()

    def save(self, state: State, boxes: Sequence[Weight], *, last: bool) -> None:
        """Start a save. Training waits only for a copy of the boxes, which the `last` save does not need."""
        self.wait()
        staged = [
            replace(box, values=box.values.to("cpu", copy=not last, memory_format=torch.contiguous_format))
            for box in boxes
            if box.owned and box.values.numel()
        ]
        self._save = self._thread.submit(self._write, state, staged)

    def wait(self) -> None:
        """Return when the save in progress is on disk, or raise its error."""
        if self._save is not None:
            self._save.result()

    @property
    def writing(self) -> bool:
        return self._save is not None and not self._save.done()

    def _write(self, state: State, boxes: list[Weight]) -> None:
        final = self._folder.checkpoints / checkpoint_name(state.step)
        draft = self._folder.draft(f"{final.name}-{self._launch}")
        try:
            files: dict[str, str] | str = self._write_files(draft, state, boxes)
        except (OSError, SafetensorError) as error:
            files = str(error)
        boxes.clear()
        results = from_all_ranks(files, self._group)
        try:
            if failures := [result for result in results if isinstance(result, str)]:
                raise OSError(failures[0])
            if self._rank == 0:
                listed = {name: sha for result in results if isinstance(result, dict) for name, sha in result.items()}
                self._commit(draft, final, Manifest(format=FORMAT, files=listed))
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            raise RunError(f"Could not save {final}: {error}. Earlier checkpoints are kept.") from error

    def _write_files(self, draft: Path, state: State, boxes: list[Weight]) -> dict[str, str]:
        """Write this rank's files, and return their digests."""
        draft.mkdir(parents=True, exist_ok=True)
        written = [draft / f"rank-{self._rank:05d}.safetensors"]
        write_boxes(written[0], boxes)
        # The library makes its file private, where a run's other files follow the umask.
        written[0].chmod(draft.stat().st_mode & 0o666)
        if self._rank == 0:
            (draft / STATE).write_text(state.model_dump_json(indent=1), encoding="utf-8")
            written.append(draft / STATE)
            if self._tokenizer is not None:
                (draft / TOKENIZER).mkdir()
                self._tokenizer.save(draft / TOKENIZER)
                written += (draft / TOKENIZER).iterdir()
            for name, content in self._carried.items():
                (draft / CARRIED).mkdir(exist_ok=True)
                (draft / CARRIED / name).write_bytes(content)
                written.append(draft / CARRIED / name)
        for path in written:
            sync(path)
        return {path.relative_to(draft).as_posix(): digest(path) for path in written}

    def _commit(self, draft: Path, final: Path, manifest: Manifest) -> None:
        (draft / MANIFEST).write_text(manifest.model_dump_json(indent=1), encoding="utf-8")
        for path in (draft / MANIFEST, *draft.glob(TOKENIZER), draft, self._folder.path / METRICS):
            sync(path)
        draft.rename(final)
        sync(final.parent)
        self._folder.mark_saved()
        for old in list_checkpoints(final.parent)[: -self._keep]:
            # Renamed first, so that a kill cannot leave half of one under a checkpoint's name.
            shutil.rmtree(old.rename(self._folder.draft(old.name)))
