"""A run folder, read as the series and figures that a comparison needs."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import yaml
from numpy.typing import NDArray

from turnout.base.errors import UserError
from turnout.base.storage import any_path
from turnout.checkpoints.format import STATE, list_checkpoints
from turnout.contracts.shape import ModelShape
from turnout.launch.folder import RunFolder
from turnout.launch.reporter import Speed, Summary
from turnout.recipe.recipe import RECORD
from turnout.training.validation import VAL_LOSS

Series = NDArray[np.float64]

_MOST_WARM_UP_STEPS = 10
_NO_PARENT = {"run_id": None, "step": 0, "tokens": 0, "flops": 0, "seconds": 0}
_SET = f"{VAL_LOSS}/"


@dataclass(frozen=True)
class Run:
    """Each series has a value for each step from 1, and NaN where there is none, as before a branch's first step."""

    folder: Path
    recipe: dict[str, Any]
    """As the latest launch resolved it."""
    shape: ModelShape
    summary: Summary | None
    """Of the latest launch that came to its end."""
    loss: Series
    val_loss: Series
    val_sets: dict[str, Series]
    seconds: Series
    """Of its own steps alone."""
    skipped: int
    state: dict[str, Any]
    """Its newest checkpoint's. It is empty if there is none."""

    @classmethod
    def read(cls, path: Path) -> Self:
        folder = RunFolder(path)
        try:
            recipe, lines = yaml.safe_load(folder.recipe.read_bytes()), folder.read_metrics()
            shape = ModelShape(**{key: value for key, value in recipe["model"].items() if key != "init_from"})
            summary = Summary.from_json(folder.summary.read_bytes()) if folder.summary.exists() else None
            first = recipe[RECORD].get("parent", _NO_PARENT)["step"]
            keys = dict.fromkeys(key for line in lines for key in line if key.startswith(_SET))
            sets = {key.removeprefix(_SET): _series(lines, key, first) for key in keys}
            loss, val_loss = (_series(lines, key, first) for key in ("loss", VAL_LOSS))
            seconds, skipped = _series(lines, "step_seconds", 0), sum(line["skipped"] for line in lines)
            run = cls(path, recipe, shape, summary, loss, val_loss, sets, seconds, skipped, _state(folder))
            steps = [*range(first + 1, len(run.loss) + 1)]
            whole = run.ranks and run.step_tokens and [line["step"] for line in lines] == steps
        except (OSError, ValueError, LookupError, TypeError, yaml.YAMLError) as error:
            reason = "it has no recipe.yaml" if not folder.recipe.exists() else repr(error)[:80]
            raise UserError(
                f"{path} cannot be read as a run ({reason}). Give the run_dir of a finished run."
            ) from error
        if not (lines and whole):
            raise UserError(
                f"{folder.metrics} does not hold each step from {first + 1}. Give the run_dir of a finished run."
            )
        return run

    @property
    def parent(self) -> dict[str, Any]:
        """What a branch records of its parent. The counts are 0 for a run that has none."""
        parent: dict[str, Any] = self.recipe[RECORD].get("parent", _NO_PARENT)
        return parent

    def is_parent_of(self, other: "Run") -> bool:
        return "run_id" in self.state and self.state["run_id"] == other.parent["run_id"]

    def ancestors(self) -> Iterator["Run"]:
        """Those that are still where it found them, the parent first, each up to the step where its child left."""
        if step := self.parent["step"]:
            with suppress(UserError):
                run = Run.read(any_path(self.parent["path"]).parents[1])
                if run.is_parent_of(self):
                    yield replace(run, loss=run.loss[:step], val_loss=run.val_loss[:step])
                    yield from run.ancestors()

    @property
    def spent(self) -> dict[str, Series]:
        """The `tokens`, `flops` and `seconds` up to the end of each step, with those of its ancestors."""
        tokens = np.full(len(self.seconds), float(self.step_tokens))
        own = {"tokens": tokens, "flops": tokens * (self.flops_per_token or np.nan), "seconds": self.seconds}
        before = np.full(self.parent["step"], np.nan)
        return {name: np.concatenate([before, self.parent[name] + values.cumsum()]) for name, values in own.items()}

    @property
    def data(self) -> dict[str, Any]:
        """What it records about the content of its data."""
        return dict(self.state.get("data", {}))

    @property
    def speed(self) -> Speed | None:
        return self.summary.speed if self.summary else None

    @property
    def parameters(self) -> int | None:
        return self.summary.parameters if self.summary else sum(self.state.get("parameters", {}).values()) or None

    @property
    def hardware(self) -> dict[str, Any]:
        hardware: dict[str, Any] = self.recipe[RECORD]["hardware"]
        return hardware

    @property
    def ranks(self) -> int:
        return int(self.hardware["nodes"] * self.hardware["nproc"])

    @property
    def flops_per_token(self) -> float | None:
        """Of the model that was built, as the run's summary gives it, or else its checkpoint."""
        if self.speed:
            return self.speed.flops_per_rank * self.ranks / self.speed.tokens_per_second
        if progress := self.state.get("progress"):
            return float((progress["flops"] - self.parent["flops"]) / (progress["tokens"] - self.parent["tokens"]))
        return None

    @property
    def step_tokens(self) -> int:
        return int(self.recipe["train"]["global_batch"] * self.shape.seq_len)

    @property
    def steady_seconds(self) -> Series:
        """The times of the steps after warm-up, which is the first fifth of a short run."""
        return self.seconds[min(_MOST_WARM_UP_STEPS, max(1, len(self.seconds) // 5), len(self.seconds) - 1) :]

    @property
    def warm_up_seconds(self) -> float:
        """What the first steps took beyond the usual time. Compiling falls here."""
        first = self.seconds[: -len(self.steady_seconds)]
        return max(0.0, float((first - np.median(self.steady_seconds)).sum()))


def _state(folder: RunFolder) -> dict[str, Any]:
    for checkpoint in reversed(list_checkpoints(folder.checkpoints)):
        with suppress(OSError, ValueError, LookupError, TypeError):
            state = json.loads((checkpoint / STATE).read_bytes())
            return {**state, "data": {"train": state["identity"]["data.train"], **state.get("data", {})}}
    return {}


def _series(lines: list[dict[str, Any]], key: str, before: int) -> Series:
    return np.concatenate([np.full(before, np.nan), np.array([line.get(key) for line in lines], float)])
