"""A choice of tasks, which scores any number of models."""

import operator
import os
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch.distributed as dist

from turnout.base.arithmetic import portion
from turnout.base.collective import from_all_ranks
from turnout.base.errors import UserError, suggestion
from turnout.base.progress import progress
from turnout.contracts.callback import Report, TextModel

Scores = dict[str, dict[str, float]]
"""By task or group, and then by metric. A filter's name follows its metric's after a comma."""
_SEED, _OTHER_SEED = 0, 1234
"""The harness's defaults: for Python's generator, and for NumPy's and the choice of examples."""
_RESAMPLES = 1000
"""For the standard errors that have no formula."""


@dataclass(frozen=True)
class TaskSuite:
    """Tasks of lm-evaluation-harness, by the names of tasks, groups or tags, with `*` for any text."""

    names: Sequence[str]
    include_path: Path | None = None
    num_fewshot: int | None = None
    limit: int | None = None

    def __post_init__(self) -> None:
        """Refuse what can be told without importing the harness."""
        if find_spec("lm_eval") is None:
            raise UserError(
                "Tasks need lm-evaluation-harness, which comes with Turnout's extra 'tasks': "
                'in Turnout\'s folder, run pip install ".[tasks]".'
            )
        if self.include_path is not None and not self.include_path.is_dir():
            raise UserError(f"The include path {self.include_path} is no folder. Name the one with the tasks' files.")
        if not self.names or (self.limit is not None and self.limit < 1) or (self.num_fewshot or 0) < 0:
            raise UserError("Give at least one task, a limit of 1 or more, and 0 or more examples.")

    def load(self) -> None:
        """Read the tasks and their data, and raise `UserError` if that cannot be done."""
        with _as_the_harness_runs():
            self._load()

    def _load(self) -> Any:
        manager, names = self._manager, self._matches(self._manager.all_tasks)
        try:
            loaded = manager.load(names)
        except Exception as error:  # A task is a user's file, which may fail in any way.
            cause = f"{type(error).__name__}: {error.__cause__ or error}"
            raise UserError(f"Cannot load {', '.join(self.names)}. Check the file and its data. {cause}") from error
        for name, task in loaded["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False):
                raise UserError(f"The task {name} runs code that the model writes. Run it with lm_eval, on an export.")
            own = task.get_config("num_fewshot")  # A task that says 0 takes no examples.
            task.set_config("num_fewshot", own or 0 if self.num_fewshot is None or own == 0 else self.num_fewshot)
            task.set_fewshot_seed(seed=_OTHER_SEED)
        return loaded

    def score(
        self, model: TextModel, *, stderr: bool = True, report: Report | None = None, together: bool = False
    ) -> Scores:
        """Each metric, and as `METRIC_stderr` its standard error.

        `report` hears of the progress in place of the terminal. Ranks that call this `together` divide the requests.
        """

        def watch(work: str, requests: int) -> AbstractContextManager[Report]:
            return progress(work, requests, "requests") if report is None else nullcontext(report)

        share = _among_ranks if together else operator.call
        with _as_the_harness_runs():
            loaded, backend = self._load(), import_module("turnout.commands.tasks.backend").Backend(model, watch, share)
            results = import_module("lm_eval").evaluate(
                backend, loaded, limit=self.limit, bootstrap_iters=_RESAMPLES * stderr, log_samples=False
            )["results"]
        return {task: scores for task, entries in results.items() if (scores := _scores(entries))}

    @cached_property
    def _manager(self) -> Any:
        manager = import_module("lm_eval.tasks").TaskManager
        if self.include_path is not None:
            # Reading the thousands of tasks that come with the harness takes longer than many evaluations.
            local = manager(include_path=self.include_path, include_defaults=False)
            if set(self.names) <= set(local.all_subtasks):
                return local
        return manager(include_path=self.include_path)

    def _matches(self, known: Sequence[str]) -> list[str]:
        found = []
        for name in self.names:
            if not (matches := self._manager.match_tasks([name])):
                near = suggestion(name, known)
                advice = near if near.startswith("Did") else "`lm_eval ls tasks` lists the harness's own."
                local = "A local one needs an include path, and a valid file there whose name ends in .yaml."
                raise UserError(f"There is no task called '{name}'. {advice} {local}")
            found += matches
        return list(dict.fromkeys(found))


@contextmanager
def _as_the_harness_runs() -> Iterator[None]:
    """With the seeds of its command, and without its pools of processes, its progress bars and its printing."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(_SEED)
        np.random.seed(_OTHER_SEED)
        stack.enter_context(patch.dict(os.environ, DISABLE_MULTIPROC="1"))
        stack.enter_context(patch("lm_eval.api.task.tqdm", lambda items, **_: items))
        # `datasets` would report each load to a counter online, even that of a local file.
        stack.enter_context(patch("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False))
        stack.enter_context(redirect_stdout(sys.stderr))
        yield


def _scores(entries: dict[str, Any]) -> dict[str, float]:
    """The harness names a score `METRIC,FILTER`. Its other entries are labels and counts."""
    return {key.removesuffix(",none"): float(x) for key, x in entries.items() if "," in key and isinstance(x, Real)}


def _among_ranks(answer: Callable[[list[Any]], list[Any]], requests: list[Any]) -> list[Any]:
    """Each rank takes a run of the sorted requests, so that those with a common prefix stay together."""
    order = sorted(range(len(requests)), key=requests.__getitem__)
    own = [order[place] for place in portion(len(order), dist.get_world_size(), dist.get_rank())]
    parts = from_all_ranks(dict(zip(own, answer([requests[number] for number in own]), strict=True)))
    answers = {number: found for part in parts for number, found in part.items()}
    return [answers[number] for number in range(len(requests))]
