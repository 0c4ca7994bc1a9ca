"""Benchmarks of ability during training."""

from pydantic import NonNegativeInt, PositiveInt

from turnout.api import OneOrMore, PeriodicCallback, RecipePath, Run, RunOutline, TaskSuite, UserError


class Tasks(PeriodicCallback):
    """Scores the model with lm-evaluation-harness, as `turnout eval --tasks` does, and logs `tasks/TASK/METRIC`."""

    tasks: OneOrMore[str]
    """Names of tasks, groups or tags."""
    include_path: RecipePath | None = None
    """A folder of local task files."""
    num_fewshot: NonNegativeInt | None = None
    """Examples before each question. By default, each task's own number."""
    limit: PositiveInt | None = None
    """Score only the first so many documents of each task."""

    _suite: TaskSuite

    def check(self, outline: RunOutline) -> None:
        if outline.tokenizer is None:
            raise UserError("it needs a tokenizer. Name the one that made the data: data.tokenizer=NAME.")
        self._new_suite()

    def on_start(self, run: Run) -> None:
        self._suite = self._new_suite()
        self._suite.load()  # A wrong name or a missing data set shows now, and not hours into the run.

    def on_step(self, run: Run) -> None:
        for task, scores in self._suite.score(run.model, stderr=False, report=lambda _: run.keep_alive()).items():
            run.log({f"tasks/{task}/{metric}": score for metric, score in scores.items()})
            run.note(f"{task} at step {run.step}: {', '.join(f'{name} {x:.4g}' for name, x in scores.items())}")

    def _new_suite(self) -> TaskSuite:
        return TaskSuite(self.tasks, self.include_path, self.num_fewshot, self.limit)
