"""Where a run keeps its checkpoints."""

from dataclasses import dataclass
from pathlib import Path

from turnout.base.storage import DRAFT

RECIPE, METRICS = "recipe.yaml", "metrics.jsonl"


@dataclass(frozen=True)
class CheckpointStore:
    path: Path
    """The run folder."""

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

    def mark_saved(self) -> None:
        (self.path / ".saved").touch()
