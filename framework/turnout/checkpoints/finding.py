"""Finding the newest checkpoint that is whole."""

from pathlib import Path

from turnout.base.errors import UserError
from turnout.base.hardware import World
from turnout.checkpoints.format import MANIFEST, Checkpoint, list_checkpoints, newest_whole
from turnout.checkpoints.store import CheckpointStore


def newest_of_run(path: Path, world: World | None = None) -> tuple[Checkpoint, dict[Path, str]]:
    """As `newest_whole`, of a run's checkpoints or of the one that the path names."""
    paths = [path] if (path / MANIFEST).is_file() else list_checkpoints(CheckpointStore(path).checkpoints)
    if not paths:
        raise UserError(f"{path} has no checkpoint. Give the run_dir of a run that has saved one.")
    return newest_whole(paths, world)
