"""The checkpoint format.

A checkpoint is a folder of shard files, their `index.json`, `state.json`, the tokenizer if there is one, and
`manifest.json`, which gives the format's version and every other file's SHA-256. A file that the manifest does not
list is no part of it. Format 1 had no index, and hashed each file whole.
"""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field
from pydantic_core import to_jsonable_python

from turnout.base.errors import UserError
from turnout.base.locks import ReadLock
from turnout.base.remote import RemotePath
from turnout.base.storage import reading
from turnout.checkpoints.adaptation import Adaptation
from turnout.checkpoints.lineage import Parent, Progress
from turnout.checkpoints.positions import load_repeating_positions
from turnout.checkpoints.shards import Index, ShardReader
from turnout.contracts.shape import ModelShape
from turnout.contracts.tokenizer import Tokenizer
from turnout.contracts.weight import Weight
from turnout.data.tokenizer import load_tokenizer

FORMAT = 2
MANIFEST, STATE, INDEX, TOKENIZER, CARRIED = "manifest.json", "state.json", "index.json", "tokenizer", "carried"
BLOCK_BYTES = 2**24
"""A larger file is hashed in blocks of this size, so that ranks can share the work of verifying it."""


class Manifest(BaseModel, frozen=True, strict=True, defer_build=True):
    format: Annotated[int, Field(ge=1)]
    files: dict[str, str | Annotated[list[str], Field(min_length=1)]]
    """The digest of each, or of each of its blocks."""

    @property
    def shard_files(self) -> list[str]:
        return sorted(name for name in self.files if re.fullmatch(r"rank-[0-9]+\.safetensors", name))


class State(BaseModel, frozen=True, defer_build=True):
    """All of a checkpoint that is not a tensor."""

    step: int
    run_id: str
    shape: ModelShape
    parameters: dict[str, int]
    """The elements of each."""
    block_layout: str | None
    identity: dict[str, Any]
    """What makes it this run, by recipe key. A launch that differs in any of these is refused."""
    recipe: dict[str, Any]
    """As it was resolved by the launch that saved."""
    mixins: dict[str, dict[str, Any]]
    """The mixin's state, under its name."""
    partitioner: dict[str, Any]
    data: dict[str, Any] = {}
    """What the run trained on and held out, as `Data.record` gives it."""
    metrics: dict[str, Any] = {}
    """The step's line, which reaches `metrics.jsonl` only after the save has begun and any evaluation has run."""
    health: dict[str, Any] = {}
    """How the loss has gone so far, to tell a divergence across resumes."""
    adaptation: Adaptation | None = None
    """If the run has an adapter."""
    written: dict[str, Any] = {}
    """The keys that the recipe itself set, for a branch to inherit."""
    progress: Progress | None = None
    parent: Parent | None = None
    """If the run is a branch."""
    tallies: dict[str, Any] = {}
    """What layers keep beside their parameters, such as the scales of fp8, by the layer's name."""
    callbacks: dict[str, dict[str, Any]] = {}
    """Each one's state, and which calls of this step it had heard."""

    @property
    def is_branch_point(self) -> bool:
        """Whether this is still the parent's checkpoint, in the first launch of a branch."""
        return self.parent is not None and self.parent.progress.step == self.step

    @property
    def finished(self) -> bool:
        """Whether this was the last step of the run, as it was planned then."""
        return bool(self.step >= self.recipe["train"]["steps"])

    # pydantic's own JSON refuses the lone surrogates that stand for a file name's bytes that are not UTF-8.
    def to_json(self) -> str:
        return json.dumps(self.model_dump(), indent=1, default=to_jsonable_python)

    @classmethod
    def read(cls, checkpoint: Path) -> Self:
        """A checkpoint's state, unverified. Raises `ValueError` if the file holds anything else."""
        return cls.model_validate(json.loads((checkpoint / STATE).read_bytes()))


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose files have been verified."""

    path: Path
    state: State
    manifest: Manifest
    lock: ReadLock
    """Keeps a live run from pruning it, until this object is gone or the lock is released."""
    load_base: Callable[[Sequence[Weight]], None] | None = None
    """Fills the frozen weights that a run with an adapter leaves out. `with_base` sets it."""

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return load_tokenizer(self.path / TOKENIZER) if self._files_in(TOKENIZER) else None

    @cached_property
    def carried(self) -> dict[str, bytes]:
        """The files that came with an imported model, by name."""
        with reading(self.path):
            return {name: (self.path / CARRIED / name).read_bytes() for name in self._files_in(CARRIED)}

    def check_parameters(self, names: Collection[str]) -> None:
        """Refuse a model that would leave a saved parameter unused, or one of its own unfilled."""
        if different := sorted(set(names) ^ set(self.state.parameters)):
            raise UserError(
                f"block: {self.path} was saved with the block {self.state.recipe['block']['name']}, which has other "
                f"parameters, such as {different[0]}. Use a block with the same ones, or start a run in a new run_dir."
            )

    def load(self, shards: Sequence[Weight]) -> None:
        """Fill shards of weights or of optimizer state."""
        load_repeating_positions(self._fill, self.state.shape.max_positions, shards)

    def _fill(self, shards: Sequence[Weight]) -> None:
        if self.load_base is not None:
            left_out = self.state.parameters.keys() - self._reader.tensors
            self.load_base([shard for shard in shards if shard.name in left_out])
            shards = [shard for shard in shards if shard.name not in left_out]
        self._reader.fill(shards)

    @cached_property
    def _reader(self) -> ShardReader:
        with reading(self.path):
            if INDEX in self.manifest.files:
                return ShardReader(self.path, Index.model_validate_json((self.path / INDEX).read_bytes()))
            return ShardReader(self.path, Index.from_headers(self.path, self.manifest.shard_files))

    def _files_in(self, folder: str) -> list[str]:
        return sorted(name.partition("/")[2] for name in self.manifest.files if name.startswith(f"{folder}/"))


def checkpoint_name(step: int) -> str:
    return f"step-{step:06d}"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def list_checkpoints(folder: Path) -> list[Path]:
    """The checkpoints in a run's `checkpoints` folder, oldest first."""
    named = (path for path in folder.glob("step-*") if re.fullmatch(r"step-[0-9]+", path.name))
    # On a disk, a checkpoint gets its name last. In a bucket, it gets its manifest last.
    return sorted(
        (path for path in named if not isinstance(path, RemotePath) or (path / MANIFEST).exists()), key=step_of
    )


def digest(path: Path, block: int = 0, blocks: int = 1) -> str:
    """The SHA-256 of a file, or of one of its `blocks`. The last one runs to the end of the file."""
    with path.open("rb") as file:
        file.seek(block * BLOCK_BYTES)
        if block < blocks - 1:
            return hashlib.sha256(file.read(BLOCK_BYTES)).hexdigest()
        return hashlib.file_digest(file, "sha256").hexdigest()


def digests(path: Path) -> str | list[str]:
    """A file's entry in a manifest."""
    blocks = -(-path.stat().st_size // BLOCK_BYTES)
    return [digest(path, block, blocks) for block in range(blocks)] if blocks > 1 else digest(path)
