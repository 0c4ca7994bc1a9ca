"""What a checkpoint keeps so that a branch can go on from it, and what a branch keeps of its parent."""

from typing import Any

from pydantic import BaseModel

from turnout.data.places import Bookmark


class Progress(BaseModel, frozen=True, defer_build=True):
    """What has gone into the weights since the first step of the first ancestor."""

    bookmark: Bookmark = Bookmark()
    tokens: int = 0
    flops: int = 0
    seconds: float = 0.0
    """Of steps alone."""

    @property
    def step(self) -> int:
        return self.bookmark.step


class Parent(BaseModel, frozen=True, defer_build=True):
    """The checkpoint that a run branched from. It holds all that later launches need, so the parent may be deleted."""

    path: str
    run_id: str
    progress: Progress
    inherited: dict[str, Any]
    """The layer that lies under the branch's recipe."""

    def record(self) -> dict[str, Any]:
        """For `recipe.yaml` and the loggers."""
        counts = self.progress.model_dump(exclude={"bookmark"})
        return {"path": self.path, "run_id": self.run_id, "step": self.progress.step, **counts}
