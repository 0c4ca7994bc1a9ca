"""What a comparison found, as plain values. `report.json` is these. None of this imports torch."""

import json
from dataclasses import asdict, dataclass, field
from typing import Literal

FORMAT = 1
AUTHOR = "turnout compare"

Points = list[tuple[int, float]]
"""(step, value)"""


@dataclass(frozen=True)
class Noise:
    """A variant's final gap from the baseline, beside what a change of seed does."""

    metric: Literal["val_loss", "loss"]
    gap: float
    """The difference of the means over seeds."""
    noise: float
    """Two standard deviations between seeds, pooled over the variant and the baseline."""
    inside: bool


@dataclass(frozen=True)
class Figures:
    """Losses are means over the seeds. Gaps and ratios are against the baseline."""

    steps: int
    parameters: int | None
    tokens: int
    """With those of a branch's ancestors, as are the next two."""
    flops: float | None
    """The matmuls of the forward and backward passes, with causal attention counted at half."""
    seconds: float
    """Of steps alone."""
    loss: float | None
    val_loss: float | None
    val_sets: dict[str, float | None]
    """The loss of each named validation set."""
    max_loss_gap: float | None
    """The largest absolute difference of the training loss at any step."""
    noise: Noise | None
    """None with one seed."""
    skipped_steps: int
    tokens_per_second: float
    """At the median step time after warm-up."""
    mfu: float | None
    speed_ratio: float
    speed_ratio_spread: tuple[float, float]
    """From the 10th to the 90th percentile of the ratio between stretches of the two runs."""
    peak_memory: int | None
    """Bytes, on the rank that needed most."""
    setup_seconds: float | None
    """From the loaded recipe to the first step, with any building of kernels."""
    warm_up_seconds: float
    """What the first steps took beyond the usual time, with any compiling."""


@dataclass(frozen=True)
class Curves:
    """For the charts. A long run's steps are merged into a few hundred points."""

    loss: Points = field(default_factory=list)
    val_loss: Points = field(default_factory=list)
    gap: Points = field(default_factory=list)
    """The loss less the baseline's. A merged point is the step that is furthest from it."""
    val_sets: dict[str, Points] = field(default_factory=dict)
    spent: dict[str, Points] = field(default_factory=dict)
    """The `tokens`, `flops` and `seconds` up to each step that the other curves have."""


@dataclass(frozen=True)
class Result:
    """One variant."""

    name: str
    settings: dict[str, str]
    status: Literal["finished", "failed", "refused"]
    error: str | None
    run_dirs: list[str]
    figures: Figures | None = None
    curves: Curves = field(default_factory=Curves)
    parent: str | None = None
    """Of a branch: that variant's name, or else the checkpoint's path."""
    branch_step: int = 0


@dataclass(frozen=True)
class Comparison:
    title: str
    description: str
    """The model, the length of the runs and the hardware."""
    seeds: int
    baseline: str | None
    """The first variant that finished."""
    variants: list[Result]
    seed_noise: Points
    """Two standard deviations of the baseline's loss between seeds. It is empty with one seed."""
    differences: dict[str, dict[str, str]]
    """Each resolved setting in which finished variants differ, by variant."""
    notes: list[str]
    ancestors: list[Curves] = field(default_factory=list)
    """Of the runs that the variants branched from, and that are not among them."""

    @property
    def validated(self) -> bool:
        """Whether every variant that finished has a final validation loss."""
        return all(figures.val_loss is not None for _, figures in self.finished)

    @property
    def val_sets(self) -> list[str]:
        return list(dict.fromkeys(name for result in self.variants for name in result.curves.val_sets))

    @property
    def failed(self) -> list[Result]:
        return [result for result in self.variants if result.status != "finished"]

    @property
    def finished(self) -> list[tuple[Result, Figures]]:
        return [(result, result.figures) for result in self.variants if result.figures is not None]

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "written_by": AUTHOR} | asdict(self), allow_nan=False) + "\n"
