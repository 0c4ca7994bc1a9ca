"""Where a run keeps its checkpoints, and how one comes and goes there: whole, or not at all."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from turnout.base.errors import RunError
from turnout.base.locks import unread
from turnout.base.storage import DRAFT, publish, sync
from turnout.checkpoints.format import MANIFEST, Manifest

RECIPE, METRICS = "recipe.yaml", "metrics.jsonl"


@dataclass(frozen=True)
class CheckpointStore:
    path: Path
    """The run folder."""

    @property
    def desk(self) -> Path:
        """Where a launch writes all but the checkpoints. It is a local folder even if the run's is not."""
        return self.path

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def draft(self, name: str) -> Path:
        """A place for what is not, or no longer, a checkpoint. The next launch removes what is left there."""
        return self.checkpoints / f"{DRAFT}{name}"

    @property
    def was_saved(self) -> bool:
        """Whether the run has ever had a checkpoint, even if none is here now."""
        return (self.path / ".saved").exists()

    def make_way(self, name: str) -> None:
        """Rank 0 calls this before any rank seals its files for a checkpoint."""

    def seal(self, draft: Path, name: str, files: Sequence[Path]) -> None:
        """Store some of a draft's files for good."""
        for file in files:
            sync(file)

    @staticmethod
    def require(may_write: Callable[[], bool]) -> None:
        if not may_write():
            raise RunError("another launch has taken the run folder over")

    def commit(self, draft: Path, name: str, manifest: Manifest, may_write: Callable[[], bool]) -> None:
        """Make a checkpoint of a draft whose files are all sealed."""
        self.require(may_write)
        (draft / MANIFEST).write_text(manifest.model_dump_json(indent=1), encoding="utf-8")
        for path in (draft / MANIFEST, *{(draft / file).parent for file in manifest.files}):
            sync(path)
        # A power cut should not leave a checkpoint without the metrics before it. But those are no reason to lose it.
        with suppress(OSError):
            sync(self.path / METRICS)
        publish(draft, self.checkpoints / name)
        (self.path / ".saved").touch()

    def remove(self, checkpoint: Path) -> None:
        """Raises `BlockingIOError` if someone is reading it. Of a link to a checkpoint, only the link goes."""
        manifest = checkpoint / MANIFEST
        with unread(manifest) if manifest.exists() else nullcontext():
            # Renamed first, so that a kill cannot leave half of one under a checkpoint's name.
            leftover = checkpoint.rename(self.draft(checkpoint.name))
        _delete(leftover)

    def remove_drafts(self) -> None:
        for draft in [*self.checkpoints.glob(f"{DRAFT}*"), *self.path.glob(f"{DRAFT}*")]:
            with suppress(OSError):
                _delete(draft)


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()
