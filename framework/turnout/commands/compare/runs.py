"""A run folder, read as the series and figures that a comparison needs."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import yaml
from numpy.typing import NDArray

from turnout.base.errors import UserError
from turnout.checkpoints.format import STATE, list_checkpoints
from turnout.contracts.shape import ModelShape
from turnout.launch.folder import RunFolder
from turnout.launch.reporter import Speed, Summary
from turnout.recipe.recipe import RECORD

Series = NDArray[np.float64]

_MOST_WARM_UP_STEPS = 10


@dataclass(frozen=True)
class Run:
    """Each series has a value for each step from 1, and NaN where there is none."""

    folder: Path
    recipe: dict[str, Any]
    """As the latest launch resolved it."""
    shape: ModelShape
    speed: Speed | None
    """Of the latest launch that came to its end."""
    loss: Series
    val_loss: Series
    seconds: Series
    skipped: int
    data: dict[str, Any]
    """What its newest checkpoint records about the content of its data. It is empty if there is none."""

    @classmethod
    def read(cls, path: Path) -> Self:
        folder = RunFolder(path)
        try:
            recipe, lines = yaml.safe_load(folder.recipe.read_bytes()), folder.read_metrics()
            shape = ModelShape(**{key: value for key, value in recipe["model"].items() if key != "init_from"})
            speed = Summary.from_json(folder.summary.read_bytes()).speed if folder.summary.exists() else None
            loss, val_loss, seconds = (_series(lines, key) for key in ("loss", "val_loss", "step_seconds"))
            run = cls(
                path,
                recipe,
                shape,
                speed,
                loss,
                val_loss,
                seconds,
                sum(line["skipped"] for line in lines),
                _data(folder),
            )
            whole = run.ranks and run.step_tokens and [line["step"] for line in lines] == [*range(1, len(lines) + 1)]
        except (OSError, ValueError, LookupError, TypeError, yaml.YAMLError) as error:
            reason = "it has no recipe.yaml" if not folder.recipe.exists() else repr(error)[:80]
            raise UserError(
                f"{path} cannot be read as a run ({reason}). Give the run_dir of a finished run."
            ) from error
        if not (lines and whole):
            raise UserError(f"{folder.metrics} does not hold each step from 1. Give the run_dir of a finished run.")
        return run

    @property
    def hardware(self) -> dict[str, Any]:
        hardware: dict[str, Any] = self.recipe[RECORD]["hardware"]
        return hardware

    @property
    def ranks(self) -> int:
        return int(self.hardware["nodes"] * self.hardware["nproc"])

    @property
    def flops_per_token(self) -> float | None:
        """Of the model that was built, as the run's summary gives it."""
        return self.speed.flops_per_rank * self.ranks / self.speed.tokens_per_second if self.speed else None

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


def _data(folder: RunFolder) -> dict[str, Any]:
    for checkpoint in reversed(list_checkpoints(folder.checkpoints)):
        with suppress(OSError, ValueError, LookupError, TypeError):
            state = json.loads((checkpoint / STATE).read_bytes())
            return {"train": state["identity"]["data.train"], **state.get("data", {})}
    return {}


def _series(lines: list[dict[str, Any]], key: str) -> Series:
    return np.array([line.get(key) for line in lines], float)
