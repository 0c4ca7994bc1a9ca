"""What a launch tells whoever watches it, and what it returns. None of this imports torch."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from turnout.base.storage import any_path


class Reporter:
    """Hears a launch's progress on rank 0. This one keeps it to itself."""

    def header(self, rows: Mapping[str, str]) -> None:
        """What is about to run, by topic."""

    def note(self, text: str) -> None:
        """Something that the user should know."""

    def begin(self, steps: range, total: int, step_tokens: int) -> None:
        """These steps of the run's `total` follow."""

    def step(self, metrics: Mapping[str, Any]) -> None:
        """A line of `metrics.jsonl`."""

    def end(self, summary: "Summary", *, complete: bool) -> None:
        """The launch ran steps, and they are saved. A `complete` run has had its last evaluation too."""


@dataclass(frozen=True)
class Speed:
    """How a launch's steps went."""

    setup_seconds: float
    """From the loaded recipe to the first step."""
    tokens_per_second: float
    """At the median step time."""
    flops_per_rank: float
    """The model's matmul arithmetic at that speed, each second."""
    mfu: float | None
    """That as a share of the device's peak, where the peak is known."""
    peak_memory: int
    """Bytes, on the rank that needed most."""
    skipped_steps: int


@dataclass(frozen=True)
class Summary:
    """Where a launch left its run. `summary.json` in the run folder has that of the last launch that ran steps."""

    run_dir: Path
    step: int
    steps: int
    loss: float | None
    val_loss: float | None
    """Of `step`, if it was evaluated."""
    parameters: int
    speed: Speed | None
    """None if there was nothing to run."""
    diverged_after: int | None = None
    """If the loss has blown up and not come back, the last step at which it was good."""
    stop_reason: str | None = None
    """If a callback has stopped the run, why."""

    @property
    def finished(self) -> bool:
        return self.step >= self.steps

    def to_json(self) -> str:
        return json.dumps(asdict(self) | {"run_dir": str(self.run_dir)}, indent=1) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        fields = json.loads(text)
        return cls(
            **fields | {"run_dir": any_path(fields["run_dir"]), "speed": fields["speed"] and Speed(**fields["speed"])}
        )
