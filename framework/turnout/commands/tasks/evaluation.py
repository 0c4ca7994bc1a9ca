"""`turnout eval --tasks`"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from turnout.base.storage import local_path
from turnout.commands.language_model import APPLICABLE, LanguageModel
from turnout.commands.opening import open_model
from turnout.commands.tasks.suite import Scores, TaskSuite
from turnout.launch.launcher import hand_back, launch
from turnout.launch.rendezvous import joined, world_from_environment


@dataclass(frozen=True)
class TaskEvaluation:
    """How a model does on tasks of lm-evaluation-harness."""

    tasks: Scores
    """By task or group, and then by metric, each with its `METRIC_stderr`."""
    step: int | None
    """Of the checkpoint. None for a Hugging Face model."""


def evaluate_tasks(
    model: str | Path,
    *overrides: str,
    tasks: str | Sequence[str],
    include_path: str | Path | None = None,
    num_fewshot: int | None = None,
    limit: int | None = None,
    nproc: int = 1,
) -> TaskEvaluation:
    """Score a model on tasks. With `nproc`, local ranks each load the whole model, and divide the requests."""
    names = [tasks] if isinstance(tasks, str) else list(tasks)
    suite = TaskSuite(names, None if include_path is None else local_path(include_path), num_fewshot, limit)
    if nproc != 1:
        options = {"include-path": include_path, "num-fewshot": num_fewshot, "limit": limit}
        flags = [f"--{flag}={value}" for flag, value in options.items() if value is not None]
        arguments = ["eval", f"--tasks={','.join(names)}", *flags, "--", str(model), *overrides]
        return TaskEvaluation(**json.loads(launch(arguments, nproc)))

    world = world_from_environment()
    with joined(world, timeout=0):  # One rank's part may take much longer than another's.
        opened = open_model(str(model), overrides, APPLICABLE, world)
        report = None if world.rank == 0 else lambda _: None
        scores = suite.score(LanguageModel(opened), report=report, together=world.size > 1)
    result = TaskEvaluation(scores, opened.state.step if opened.state else None)
    hand_back(json.dumps(asdict(result)))
    return result
