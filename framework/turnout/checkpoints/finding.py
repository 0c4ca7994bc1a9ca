"""Finding the newest checkpoint that is whole, also while its run goes on and prunes.

With a `world`, all its ranks make the same call. They get the same checkpoint, and each hashes only its share.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from turnout.base.collective import from_all_ranks, on_first_rank
from turnout.base.errors import UserError
from turnout.base.hardware import World
from turnout.base.locks import ReadLock
from turnout.base.remote import RemotePath
from turnout.checkpoints.format import (
    BLOCK_BYTES,
    FORMAT,
    MANIFEST,
    STATE,
    Checkpoint,
    Manifest,
    State,
    digest,
    list_checkpoints,
)
from turnout.checkpoints.store import CheckpointStore

_MAX_MANIFEST_BYTES = 2**26
_PRUNED = "it was pruned"


class _Pruned(UserError):
    """A checkpoint went between being listed and being locked."""


def newest_of_run(path: Path, world: World | None = None) -> tuple[Checkpoint, dict[Path, str]]:
    """As `newest_whole`, of a run's checkpoints or of the one that the path names."""

    def candidates() -> list[Path]:
        return [path] if (path / MANIFEST).is_file() else list_checkpoints(CheckpointStore(path).checkpoints)

    # A run prunes a checkpoint only when it has a newer one.
    while paths := on_first_rank(candidates) if world else candidates():
        with suppress(_Pruned):
            return newest_whole(paths, world)
    raise UserError(f"{path} has no checkpoint. Give the run_dir of a run that has saved one.")


def newest_whole(paths: Sequence[Path], world: World | None = None) -> tuple[Checkpoint, dict[Path, str]]:
    """The last of these checkpoints that verifies, and what is wrong with each later one."""
    damaged: dict[Path, str] = {}
    for path in reversed(paths):
        found = _open(path, world or World())
        mine = found if isinstance(found, str) else None
        reasons = list(filter(None, from_all_ranks(mine) if world else [mine]))
        if isinstance(found, Checkpoint) and not reasons:
            return found, damaged
        if reasons[0] == _PRUNED:
            raise _Pruned(f"{path} was removed while it was being opened. Try again.")
        damaged[path] = reasons[0]
    lines = [f"The checkpoint {path} is damaged: {reason}." for path, reason in damaged.items()]
    lines.append("No whole checkpoint is left. Restore one from a copy, or start a run in a new run_dir.")
    raise UserError("\n".join(lines))


def _open(path: Path, world: World) -> Checkpoint | str:
    """The checkpoint, or else what is wrong with this rank's share of its files."""
    reading, path = MANIFEST, path.listed() if isinstance(path, RemotePath) else path
    try:
        lock = ReadLock(path / MANIFEST)
        manifest = _read_manifest(path)
        for name, block, expected in _share(manifest, world):
            if not (path / name).is_file():
                raise FileNotFoundError(0, "", name)
            if isinstance(path, RemotePath) and len(expected) > 1:
                # A store checks what it is sent, and hashing would fetch every weight a second time.
                whole = -(-(path / name).stat().st_size // BLOCK_BYTES) == len(expected)
            else:
                whole = digest(path / name, block, len(expected)) == expected[block]
            if not whole:
                return f"{name} is truncated or altered"
        reading = STATE
        return Checkpoint(path, State.read(path), manifest, lock)
    except FileNotFoundError as error:
        return f"{Path(error.filename).name!r} is missing" if path.exists(follow_symlinks=False) else _PRUNED
    except OSError as error:
        return f"{Path(error.filename or MANIFEST).name} cannot be read ({error.strerror})"
    except (ValueError, RecursionError):
        return f"{reading} is truncated or altered"


def _read_manifest(path: Path) -> Manifest:
    with (path / MANIFEST).open("rb") as file:
        fields = json.loads(file.read(_MAX_MANIFEST_BYTES))
    if isinstance(fields, dict) and isinstance(fields.get("format"), int) and fields["format"] > FORMAT:
        raise UserError(f"{path} has format {fields['format']}, and this Turnout reads {FORMAT}. Upgrade Turnout.")
    manifest = Manifest.model_validate(fields)
    elsewhere = any(name.startswith("/") or ".." in PurePosixPath(name).parts for name in manifest.files)
    if elsewhere or STATE not in manifest.files or not manifest.shard_files:
        raise ValueError("not the files of a checkpoint")
    return manifest


def _share(manifest: Manifest, world: World) -> Iterator[tuple[str, int, list[str]]]:
    """The blocks that this rank verifies, each as its file, its number, and the digests of that file's blocks.

    They are consecutive, so on the mesh that saved they are about those that the rank goes on to load.
    """
    listed = {name: [entry] if isinstance(entry, str) else entry for name, entry in manifest.files.items()}

    def blocks(names: Sequence[str]) -> list[tuple[str, int, list[str]]]:
        return [(name, block, listed[name]) for name in names for block in range(len(listed[name]))]

    if world.rank == 0:
        yield from blocks(sorted(listed.keys() - set(manifest.shard_files)))
    shared = blocks(manifest.shard_files)
    yield from shared[len(shared) * world.rank // world.size : len(shared) * (world.rank + 1) // world.size]
