"""The checkpoint format, and finding the newest checkpoint that is whole.

A checkpoint is a folder of shard files, `state.json`, the tokenizer if there is one, and `manifest.json`, which
gives the format's version and every other file's SHA-256.
"""

import hashlib
import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from turnout.base.collective import from_all_ranks
from turnout.base.errors import UserError
from turnout.base.hardware import World
from turnout.checkpoints.shards import ShardReader
from turnout.contracts.shape import ModelShape
from turnout.contracts.tokenizer import Tokenizer
from turnout.contracts.weight import Weight
from turnout.data.tokenizer import load_tokenizer

FORMAT = 1
MANIFEST, STATE, TOKENIZER, CARRIED = "manifest.json", "state.json", "tokenizer", "carried"
_MAX_MANIFEST_BYTES = 2**24


class Manifest(BaseModel, frozen=True, strict=True, defer_build=True):
    format: int
    files: dict[str, str]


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


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose files have been verified."""

    path: Path
    state: State

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        folder = self.path / TOKENIZER
        return load_tokenizer(folder) if folder.exists() else None

    @cached_property
    def carried(self) -> dict[str, bytes]:
        """The files that came with an imported model, by name."""
        return {file.name: file.read_bytes() for file in sorted((self.path / CARRIED).glob("[!.]*"))}

    def check_parameters(self, names: Collection[str]) -> None:
        """Refuse a model that would leave a saved parameter unused, or one of its own unfilled."""
        if different := sorted(set(names) ^ set(self.state.parameters)):
            raise UserError(
                f"block: {self.path} was saved with the block {self.state.recipe['block']['name']}, which has other "
                f"parameters, such as {different[0]}. Use a block with the same ones, or start a run in a new run_dir."
            )

    def load(self, boxes: Sequence[Weight]) -> None:
        """Fill boxes of weights or of optimizer state."""
        self._reader.fill(boxes)

    @cached_property
    def _reader(self) -> ShardReader:
        return ShardReader(self.path)


def checkpoint_name(step: int) -> str:
    return f"step-{step:06d}"


def list_checkpoints(folder: Path) -> list[Path]:
    """The checkpoints in a run's `checkpoints` folder, oldest first."""
    found = (path for path in folder.glob("step-*") if re.fullmatch(r"step-[0-9]+", path.name))
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def newest_whole(paths: Sequence[Path], world: World | None = None) -> tuple[Checkpoint, dict[Path, str]]:
    """The last of these checkpoints that verifies, and what is wrong with each later one.

    With a `world`, all its ranks call this, and they share the reading.
    """
    damaged: dict[Path, str] = {}
    for path in reversed(paths):
        mine = _damage(path, world or World())
        if not (reason := next(filter(None, from_all_ranks(mine) if world else [mine]), None)):
            try:
                return Checkpoint(path, State.model_validate_json((path / STATE).read_bytes())), damaged
            except ValidationError:
                reason = f"{STATE} is not a run's state"
        damaged[path] = reason
    raise UserError(
        "\n".join(
            [
                *(f"The checkpoint {path} is damaged: {reason}." for path, reason in damaged.items()),
                "No whole checkpoint is left. Restore one from a copy, or start a run in a new run_dir.",
            ]
        )
    )


def _damage(path: Path, world: World) -> str | None:
    """What is wrong with this rank's share of a checkpoint's files."""
    try:
        with (path / MANIFEST).open("rb") as file:
            fields = json.loads(file.read(_MAX_MANIFEST_BYTES))
        if isinstance(fields, dict) and isinstance(fields.get("format"), int) and fields["format"] > FORMAT:
            raise UserError(f"{path} has format {fields['format']}, and this Turnout reads {FORMAT}. Upgrade Turnout.")
        manifest = Manifest.model_validate(fields)
        # Only files that are really here are opened, so a manifest cannot point anywhere else.
        present = {file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()}
        if missing := {STATE, *manifest.files} - present:
            return f"{min(missing)!r} is missing"
        if unlisted := {name for name in present - set(manifest.files) if name.endswith((".safetensors", STATE))}:
            return f"{min(unlisted)!r} is not in its manifest"
        for name in sorted(manifest.files)[world.rank :: world.size]:
            if digest(path / name) != manifest.files[name]:
                return f"{name} is truncated or altered"
    except OSError as error:
        return f"{Path(error.filename or MANIFEST).name} cannot be read ({error.strerror})"
    except (ValueError, RecursionError):
        return f"{MANIFEST} is truncated or altered"
    return None
