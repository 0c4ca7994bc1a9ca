"""What `turnout check` found, as plain values. `--json` prints these. None of this imports torch."""

import json
from dataclasses import asdict, dataclass
from typing import Any

FORMAT = 1


@dataclass(frozen=True)
class Memory:
    """The bytes of tensors on the rank that needs most."""

    peak: int
    moment: str
    """The part of the step in which the peak comes."""
    parts: dict[str, int]
    """At the peak, which they add up to."""
    largest: dict[str, int]
    """Each part at its own highest."""
    checkpoint_copy: int
    """Host memory that a save holds while training goes on. It is not in the peak."""


@dataclass(frozen=True)
class Target:
    """The hardware that a run was sized for."""

    nodes: int
    nproc: int
    device: str
    name: str
    memory: int
    """Bytes for each rank."""


@dataclass(frozen=True)
class Preflight:
    target: Target
    mesh: dict[str, int]
    parameters: int
    active_parameters: int
    """Less those of the experts that a token does not go to."""
    tokens_per_step: int
    tokens: int
    """Of the whole run."""
    epochs: float | None
    """None where the recipe names no data."""
    micro_batch: int
    micro_batches: int
    """For each rank in a step."""
    memory: Memory | None
    """None where a plugin cannot run without real values. A note then says why."""
    fits: bool | None
    communication: dict[str, int]
    """The bytes that the busiest rank sends in a step, by purpose."""
    resume_nodes: list[int]
    """The node counts on which this recipe resumes the run, with as many ranks on each."""
    header: dict[str, str]
    """As `turnout train` would print it."""
    recipe: dict[str, Any]
    """With each `auto` resolved for the target."""
    notes: list[str]

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT} | asdict(self), indent=1)
