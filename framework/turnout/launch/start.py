"""Where a launch takes its run up: from which checkpoint or model, and with which steps left."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from turnout.base.collective import on_first_rank
from turnout.base.errors import UserError
from turnout.base.hardware import World
from turnout.base.storage import any_path
from turnout.checkpoints.finding import newest_whole
from turnout.checkpoints.format import Checkpoint, State, checkpoint_name, list_checkpoints
from turnout.checkpoints.origin import as_plain_model
from turnout.checkpoints.pretrained import Pretrained, is_run, open_run
from turnout.checkpoints.pruning import keep_as_base
from turnout.launch.folder import RunFolder
from turnout.recipe.recipe import Recipe
from turnout.training import resume
from turnout.training.callback_records import CallbackRecords
from turnout.training.plan import Plan


def find_checkpoint(folder: RunFolder, world: World) -> tuple[Checkpoint | None, dict[Path, str]]:
    """The checkpoint to resume from, if the run has begun, and what is wrong with each later one."""
    paths, was_saved = on_first_rank(lambda: (list_checkpoints(folder.checkpoints), folder.was_saved))
    if was_saved and not paths:
        raise UserError(
            f"{folder.path} holds a run whose checkpoints are gone. Restore one, or start a run in a new run_dir."
        )
    if not paths:
        return None, {}
    return newest_whole(paths, world)


@contextmanager
def open_origin(recipe: Recipe, saved: Checkpoint | None, world: World) -> Iterator[Pretrained | None]:
    """The run that `model.init_from` names, if any. The ranks verify it together, and it is not pruned meanwhile."""
    named = recipe.settings.model.init_from
    if (own := resume.own_origin(recipe, saved)) is not None or named is None or not is_run(any_path(named)):
        yield own
        return
    checkpoint = open_run(any_path(named), world)
    try:
        origin = as_plain_model(checkpoint, recipe.registry)
        if recipe.adapter is not None and world.rank == 0:
            keep_as_base(checkpoint, recipe.settings.run_dir)
        yield origin
    finally:
        checkpoint.lock.release()


@dataclass(frozen=True)
class Start:
    """What is left for a launch to do."""

    plan: Plan
    folder: RunFolder
    state: State | None
    steps: range
    line: dict[str, Any]
    """The saved step's metrics."""
    recorded: bool = True
    """False if the launch that saved ended before it had completed and written that line."""
    final_stop: str | None = None
    """Why a callback has stopped the run for good."""

    @classmethod
    def of(cls, plan: Plan, folder: RunFolder, saved: Checkpoint | None) -> Self:
        """Raises `UserError` if the plan cannot continue the saved run."""
        train = plan.recipe.settings.train
        last = min(train.steps, train.stop_at or train.steps)
        if saved is None:
            return cls(plan, folder, None, range(1, last + 1), {})
        state = saved.state
        steps = range(state.step + 1, max(last, state.step) + 1)
        if state.is_branch_point:
            resume.check_can_branch(plan, state)
            return cls(plan, folder, state, steps, {"step": state.step})
        resume.check_same_run(plan, state)
        if state.step >= train.steps:
            resume.check_nothing_is_asked_of_finished(plan, state)
        line = on_first_rank(lambda: folder.line_of(state.step))
        callbacks = CallbackRecords(plan, state)
        whole = line is not None and ("val_loss" in line or not plan.evaluates(state.step))
        if (stop := callbacks.final_stop()) is not None:
            steps = steps[:0]
        if state.metrics and (callbacks.line_is_open or not whole):
            return cls(plan, folder, state, steps, dict(state.metrics), recorded=False, final_stop=stop)
        return cls(plan, folder, state, steps, line or {"step": state.step}, final_stop=stop)

    @property
    def first_line(self) -> int:
        """The first step whose metrics this launch writes."""
        return self.steps.start - (not self.recorded)

    @property
    def is_new(self) -> bool:
        """Whether the run has yet to save a checkpoint of its own."""
        return self.state is None or self.state.is_branch_point

    @property
    def is_idle(self) -> bool:
        return not self.steps and self.recorded

    def why_idle(self) -> str:
        done, train = self.steps.start - 1, self.plan.recipe.settings.train
        if self.final_stop is not None:
            return f"{self.final_stop} Change that callback's options, or remove it, to go on."
        if done >= train.steps:
            return f"{self.folder.path} is finished, at step {done}. Raise train.steps to extend it."
        return f"The run is at step {done}, and train.stop_at is {train.stop_at}. Raise or remove it to go on."

    def notes(self) -> Iterator[str]:
        """What a user should know of a resume, or of a new branch."""
        if (state := self.state) is None:
            return
        recipe, name = self.plan.recipe, checkpoint_name(state.step)
        yield f"Branching at step {state.step}." if self.is_new else f"Resuming from {name}."
        yield from (f"Changed {key}: {change}" for key, change in resume.changes(self.plan, state).items())
        if self.is_new:
            mixture = self.plan.data.partitioner(self.plan.layout.data, state.partitioner)
            yield from self.plan.data.reading.notes(mixture, recipe.settings.train.steps)
        elif self.steps and state.finished:
            yield f"This extends a finished run. Its final checkpoint, {name}, is never pruned."
        steps, before = recipe.settings.train.steps, (state.metrics or self.line).get("lr")
        if self.steps and steps != state.recipe["train"]["steps"] and before is not None:
            after = recipe.optimizer.options.lr * recipe.schedule.options.factor(state.step + 1, steps)
            if after != before:
                yield f"The learning rate jumps from {before:.3g} at step {state.step} to {after:.3g} at the next."
