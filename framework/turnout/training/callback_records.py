"""What checkpoints keep of a run's callbacks: their states, and how far each had come in the saved step.

A launch may be saved while a callback is at work. The next launch makes up for the calls that had not returned, so
that each state and each line is that of a run with no break.
"""

import json
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from turnout.base.errors import UserError
from turnout.checkpoints.format import State
from turnout.contracts.callback import Callback
from turnout.training.plan import Plan

Hook = Literal["on_start", "before_step", "on_step", "on_evaluation", "on_save", "on_end"]
_KEPT = 3
"""The steps whose records are kept. A GPU's weights may be two steps behind the loop."""


@dataclass(frozen=True)
class Record:
    """One callback, after the calls of one step."""

    step: int = 0
    heard: tuple[Hook, ...] = ()
    state: str = "{}"
    """As JSON, which no later call can change."""
    stop: dict[str, Any] | None = None
    """If it has stopped the run for good: the `reason`, and its `options` at the time."""

    def at(self, step: int) -> "Record":
        return self if step == self.step else Record(step, state=self.state)


def named_callbacks(plan: Plan) -> dict[str, Callback]:
    """Each under its name, with a number from the second of that name on."""
    seen, named = Counter[str](), {}
    for choice in plan.recipe.callbacks:
        seen[choice.name] += 1
        named[choice.name + (f"-{seen[choice.name]}" if seen[choice.name] > 1 else "")] = choice.options
    return named


def listens(callback: Callback, hook: Hook) -> bool:
    return getattr(type(callback), hook) is not getattr(Callback, hook)


class CallbackRecords:
    """All ranks read a checkpoint's. Only rank 0 adds to them, and any of its threads may ask for a step's."""

    def __init__(self, plan: Plan, saved: State | None) -> None:
        self._plan, self.callbacks = plan, named_callbacks(plan)
        self._resumed = {
            name: Record(saved.step if saved else 0, tuple(kept["heard"]), json.dumps(kept["state"]), kept["stop"])
            for name, kept in (saved.callbacks.items() if saved else ())
            if name in self.callbacks
        }
        self._records = {name: deque([self._resumed.get(name, Record())], _KEPT) for name in self.callbacks}

    def owed(self, hook: Hook) -> list[str]:
        """The callbacks that had yet to return from this call for the step that the launch resumes from."""
        unheard = [name for name, record in self._resumed.items() if hook not in record.heard]
        return [name for name in unheard if listens(self.callbacks[name], hook)]

    def owed_step(self) -> list[str]:
        """Those of `on_step` that can be made up for. A step's gradients and updates are in no checkpoint."""
        steps = self._plan.recipe.settings.train.steps
        return [
            name
            for name in self.owed("on_step")
            if (callback := self.callbacks[name]).wants(self._resumed[name].step, steps)
            and not (callback.reads_gradients or callback.reads_updates)
        ]

    @property
    def line_is_open(self) -> bool:
        """Whether calls are left that may add to the line of the saved step."""
        evaluated = any(self._plan.evaluates(record.step) for record in self._resumed.values())
        return bool(self.owed_step() or (evaluated and self.owed("on_evaluation")))

    def final_stop(self) -> str | None:
        """Why the saved run was stopped for good, if the callback that did so still has the same options."""
        for name, record in self._resumed.items():
            if record.stop and record.stop["options"] == self.callbacks[name].model_dump(mode="json"):
                return str(record.stop["reason"])
        return None

    def state(self, name: str) -> Any:
        return json.loads(self._records[name][-1].state)

    def add(self, name: str, step: int, hook: Hook, state: Mapping[str, Any], final_stop: str | None) -> None:
        """Note that a call has returned."""
        try:
            text = json.dumps(state)
        except (TypeError, ValueError) as error:
            raise UserError(
                f"The callback {name} has put a value in run.state that a checkpoint cannot keep: {error}. "
                "Store numbers, text, lists and dicts, such as tensor.tolist()."
            ) from error
        records = self._records[name]
        record = records[-1].at(step)
        stop = final_stop and {"reason": final_stop, "options": self.callbacks[name].model_dump(mode="json")}
        record = replace(record, heard=(*record.heard, hook), state=text, stop=stop or record.stop)
        if records[-1].step == step:
            records[-1] = record
        else:
            records.append(record)

    def to_save(self, step: int) -> dict[str, dict[str, Any]]:
        saved = {}
        for name, records in self._records.items():
            record = next(record for record in reversed(records.copy()) if record.step <= step).at(step)
            saved[name] = {"heard": record.heard, "state": json.loads(record.state), "stop": record.stop}
        return saved
