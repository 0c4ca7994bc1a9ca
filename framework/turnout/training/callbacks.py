"""Calling a run's callbacks. All ranks make the same calls here, and rank 0 passes them on."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, get_args

from torch import Tensor

from turnout.base.errors import UserError
from turnout.training.assembly import Job
from turnout.training.callback_records import Hook, listens
from turnout.training.callback_run import Launch, LiveRun, OpenModel
from turnout.training.inspection import Inspector
from turnout.training.ledger import Ledger


class Callbacks:
    def __init__(self, job: Job, ledger: Ledger, open_model: OpenModel, note: Callable[[str], None]) -> None:
        self.stop_reason: str | None = None
        """On rank 0, why a callback has stopped the run."""
        self._ledger, self._records, self._inspector = ledger, ledger.callbacks, Inspector(job, ledger)
        self._launch = Launch(job, ledger, self._inspector, open_model, note)
        self._rank, self._steps = job.plan.world.rank, job.plan.recipe.settings.train.steps
        # `wants` is asked of these, which no call has changed, so that all ranks get the same answer.
        self._options = self._records.callbacks
        self._called = {name: options.model_copy(deep=True) for name, options in self._options.items()}
        self._listeners = {
            hook: [name for name, options in self._options.items() if listens(options, hook)] for hook in get_args(Hook)
        }
        self._of_steps = list(dict.fromkeys(self._listeners["before_step"] + self._listeners["on_step"]))
        self._wanting: list[str] = []
        """Those that want the current step."""
        self._figures: dict[str, str] = {}
        """The callback that logs each."""

    @property
    def hear_evaluations(self) -> bool:
        return bool(self._listeners["on_evaluation"])

    def start(self) -> None:
        """Begin a launch, and make up for the `on_step` of the saved step."""
        self._call("on_start", self._ledger.first, self._listeners["on_start"])
        self._call("on_step", self._ledger.first, self._records.owed_step())

    def before_step(self, step: int) -> None:
        self._wanting = [name for name in self._of_steps if self._options[name].wants(step, self._steps)]
        self._call("before_step", step, [name for name in self._wanting if name in self._listeners["before_step"]])

    def before_update(self, grads: Sequence[Tensor]) -> None:
        if any(self._options[name].reads_gradients for name in self._wanting):
            self._inspector.copy_gradients(grads)
        if any(self._options[name].reads_updates for name in self._wanting):
            self._inspector.copy_weights()

    def after_step(self, step: int) -> None:
        if not self._wanting:
            return
        names = [name for name in self._listeners["on_step"] if name in self._wanting]
        readers = [name for name in names if self._options[name].reads_gradients or self._options[name].reads_updates]
        # These come first: a later launch could not make up for them, and their copies take the memory of a model.
        self._inspector.after_update()
        self._call("on_step", step, readers)
        self._inspector.forget()
        self._call("on_step", step, [name for name in names if name not in readers])

    def after_evaluation(self, step: int) -> None:
        names = self._records.owed("on_evaluation") if step == self._ledger.first else self._listeners["on_evaluation"]
        self._call("on_evaluation", step, names)

    def after_save(self, step: int) -> None:
        """Call this for any step that may have been saved. It waits for the save, if any callback listens."""
        names = self._records.owed("on_save") if step == self._ledger.first else self._listeners["on_save"]
        if names and (checkpoint := self._ledger.checkpoint_of(step)):
            self._call("on_save", step, names, checkpoint)

    def end(self, step: int) -> None:
        self._call("on_end", step, self._listeners["on_end"])

    def close(self) -> None:
        with ExitStack() as stack:
            for callback in self._called.values() if self._rank == 0 else ():
                stack.callback(callback.close)

    def _call(self, hook: Hook, step: int, names: Sequence[str], *arguments: Any) -> None:
        if not names:
            return
        with self._ledger.aside():
            if self._rank > 0:
                self._inspector.serve()
                return
            runs = [self._call_one(name, hook, step, arguments) for name in names]
            self._inspector.ask("dismiss", any(run.stop_reason for run in runs), any(run.saving for run in runs))

    def _call_one(self, name: str, hook: Hook, step: int, arguments: Sequence[Any]) -> LiveRun:
        run = LiveRun(self._launch, name, self._called[name], hook, step, self._records.state(name))
        try:
            getattr(self._called[name], hook)(run, *arguments)
        finally:
            run.over = True
            vars(run).pop("model", None)
        self._ledger.beat()  # If the run is being saved from another thread, this call must not count.
        for figure in run.figures:
            if (other := self._figures.setdefault(figure, name)) != name:
                raise UserError(f"The callbacks {other} and {name} both log {figure}. Rename or remove one.")
        self._records.add(name, step, hook, run.state, run.stop_reason if run.for_good else None)
        self._ledger.annotate(step, run.figures)
        if run.stop_reason:
            self.stop_reason = run.stop_reason
            self._launch.note(run.stop_reason)
        return run
