"""The `Run` that one call of a callback gets, on rank 0."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any, SupportsFloat

from torch import Tensor

from turnout.base.errors import UserError, suggestion
from turnout.checkpoints.format import State
from turnout.contracts.callback import Callback, Run, Tensors, TextModel
from turnout.contracts.weight import Weight
from turnout.training.assembly import Job
from turnout.training.callback_records import Hook
from turnout.training.inspection import Inspector, Kind
from turnout.training.ledger import Ledger
from turnout.training.plan import Plan
from turnout.training.reported import is_taken
from turnout.training.step import finite

OpenModel = Callable[[Plan, State, Callable[[Sequence[Weight]], None]], TextModel]
"""Makes a whole model, given what a checkpoint would record and a function that fills its weights."""
_WITHIN_A_STEP = ("before_step", "on_step", "on_evaluation")
_SECONDS_BETWEEN_BEATS = 1.0


@dataclass(frozen=True)
class Launch:
    """What the calls of a launch share."""

    job: Job
    ledger: Ledger
    inspector: Inspector
    open_model: OpenModel
    note: Callable[[str], None]


class LiveRun(Run):
    """It collects what the callback asks for, which takes effect only when the call has returned."""

    def __init__(self, launch: Launch, name: str, callback: Callback, hook: Hook, step: int, state: Any) -> None:
        plan = launch.job.plan
        self.step, self.outline, self.state = step, plan.outline, state
        self._launch, self._name, self._callback, self._hook = launch, name, callback, hook
        self.folder = launch.ledger.desk / name
        self.figures: dict[str, float | None] = {}
        self.saving, self.for_good, self.over = False, False, False
        self.stop_reason: str | None = None
        self._beaten = time.monotonic()

    @property
    def metrics(self) -> Mapping[str, Any]:
        self._ask("read", self.step)
        own = self.figures if self._hook != "before_step" else {}
        return MappingProxyType((self._launch.ledger.latest or self._launch.ledger.first_line) | own)

    @property
    def weights(self) -> Tensors:
        return _Gathered(self._ask, "weights", self.step)

    @property
    def gradients(self) -> Tensors:
        return self._copied("gradients", self._callback.reads_gradients)

    @property
    def updates(self) -> Tensors:
        return self._copied("updates", self._callback.reads_updates)

    @cached_property
    def model(self) -> TextModel:
        launch, whole = self._launch, self.weights

        def load(weights: Sequence[Weight]) -> None:
            for weight in weights:
                weight.values.copy_(weight.part(whole[weight.name]))
                self.keep_alive()

        trained = self.step - (self._hook == "before_step")
        return launch.open_model(launch.job.plan, launch.ledger.state_of({"step": trained}), load)

    def log(self, figures: Mapping[str, SupportsFloat | None]) -> None:
        self._within_a_step("log")
        for name, value in figures.items():
            if not isinstance(name, str) or not name or self._is_the_cores(name):
                raise self._error(f"logs {name!r}. Give each figure a name that the metrics do not have already.")
            if isinstance(value, str) or not (value is None or isinstance(value, SupportsFloat)):
                raise self._error(f"logs {name} as {type(value).__name__}. Log numbers, and show text with run.note.")
            self.figures[name] = None if value is None else finite(float(value))

    def save(self) -> None:
        self._within_a_step("save")
        self.saving = True

    def stop(self, reason: str, *, for_good: bool = False) -> None:
        self._within_a_step("stop")
        self.stop_reason = f"The callback {self._name} has stopped the run at step {self.step}: {reason.rstrip('.')}."
        self.for_good = for_good

    def note(self, text: str) -> None:
        self._launch.note(text)

    def keep_alive(self) -> None:
        if time.monotonic() > self._beaten + _SECONDS_BETWEEN_BEATS:
            self._ask("beat")
            self._beaten = time.monotonic()

    def _is_the_cores(self, name: str) -> bool:
        return is_taken(name) or name in self._launch.ledger.step_metrics

    def _copied(self, kind: Kind, declared: bool) -> Tensors:
        if not declared or self._hook != "on_step":
            raise self._error(f"reads run.{kind}. That is for on_step, in a class that sets reads_{kind} = True.")
        return _Gathered(self._ask, kind, self.step)

    def _ask(self, order: str, *arguments: Any) -> Any:
        self._while_called()
        return self._launch.inspector.ask(order, *arguments)

    def _within_a_step(self, method: str) -> None:
        self._while_called()
        if self._hook not in _WITHIN_A_STEP:
            raise self._error(f"calls run.{method} in {self._hook}. That is for {', '.join(_WITHIN_A_STEP)}.")

    def _while_called(self) -> None:
        if self.over:
            raise self._error(f"uses the run of a call of {self._hook} that has returned. Use the current call's.")

    def _error(self, problem: str) -> UserError:
        return UserError(f"The callback {self._name} {problem}")


class _Gathered(Tensors):
    def __init__(self, ask: Callable[..., Any], kind: Kind, step: int) -> None:
        self._ask, self._kind = ask, kind
        ask("read", step)  # So that the step's time ends here.
        self._names: list[str] = ask("names", kind)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(f"run.{self._kind} has no '{name}'. {suggestion(str(name), self._names)}")
        whole: Tensor = self._ask("gather", self._kind, name)
        return whole

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def norms(self) -> dict[str, float]:
        norms: dict[str, float] = self._ask("norms", self._kind)
        return norms
