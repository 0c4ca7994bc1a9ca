"""A trace of some steps, from PyTorch's profiler."""

from pydantic import PositiveInt
from torch.profiler import profile

from turnout.api import Callback, OneOrMore, Run, RunOutline, UserError, replacing


class Profile(Callback):
    """Traces rank 0, and writes `profile/step-000010.json` in the run's folder for Perfetto or chrome://tracing."""

    steps: OneOrMore[PositiveInt] = (10,)
    """The steps to trace. Consecutive ones share a file, which is named for the first."""
    shapes: bool = False
    """Record the shapes of each operation's inputs."""
    memory: bool = False
    """Record allocations."""
    stacks: bool = False
    """Record Python's calls too, which slows the traced steps."""

    _profiler: profile | None = None
    _first: int = 0

    def check(self, outline: RunOutline) -> None:
        if max(self.steps) > outline.steps:
            raise UserError(f"the run has {outline.steps} steps, so step {max(self.steps)} never comes. Set `steps`.")

    def wants(self, step: int, steps: int) -> bool:
        return step in self.steps

    def before_step(self, run: Run) -> None:
        if self._profiler is None:
            self._profiler = profile(record_shapes=self.shapes, profile_memory=self.memory, with_stack=self.stacks)
            self._first = run.step
            self._profiler.start()

    def on_step(self, run: Run) -> None:
        if run.step + 1 not in self.steps:
            self._write(run)

    def on_end(self, run: Run) -> None:
        self._write(run)

    def close(self) -> None:
        if self._profiler is not None:
            self._profiler.stop()
            self._profiler = None

    def _write(self, run: Run) -> None:
        if (profiler := self._profiler) is None:
            return
        self.close()  # This waits for a GPU to end the step.
        run.folder.mkdir(exist_ok=True)
        with replacing(path := run.folder / f"step-{self._first:06d}.json") as draft:
            profiler.export_chrome_trace(str(draft))
        run.note(f"The trace of step {self._first}{f' to {run.step}' if run.step > self._first else ''} is in {path}")
