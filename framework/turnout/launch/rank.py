"""One launch of a run, as each rank lives it: take the folder, resume or begin, train, and sum up."""

import os
import statistics
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from turnout.base.collective import from_all_ranks, on_first_rank
from turnout.base.errors import Interrupted, RunError, UserError
from turnout.base.hardware import World, find_device, peak_memory
from turnout.base.storage import replace_text
from turnout.checkpoints.format import Checkpoint, State, list_checkpoints, newest_whole
from turnout.checkpoints.saver import Saver
from turnout.contracts.logger import RunInfo
from turnout.launch.folder import RunFolder
from turnout.launch.journal import Journal
from turnout.launch.rendezvous import joined, world_from_environment
from turnout.launch.reporter import Reporter, Speed, Summary
from turnout.launch.signals import StopRequest
from turnout.recipe.recipe import Recipe
from turnout.training import resume
from turnout.training.assembly import Job, assemble
from turnout.training.header import describe, remarks
from turnout.training.loop import Metrics, run_steps
from turnout.training.plan import Plan, make_plan


def run_rank(recipe: Recipe, reporter: Reporter) -> Summary:
    """Train, or resume what is in the recipe's `run_dir`, as one rank of the world that the environment describes."""
    started = time.perf_counter()
    world = world_from_environment()
    device = find_device(recipe.settings.device, world)
    folder = RunFolder(recipe.settings.run_dir)
    reporter = reporter if world.rank == 0 else Reporter()
    with joined(world, device), ExitStack() as stack:
        on_first_rank(lambda: stack.enter_context(folder.locked()))
        saved, damaged = _find_checkpoint(folder, world)
        recipe = resume.continuing(recipe, saved)
        plan = make_plan(recipe, world, device, resume.own_origin(recipe, saved))
        if saved is not None:
            resume.check_same_run(plan, saved.state)
        steps = _steps_to_run(plan, saved, reporter)
        if saved is not None and not steps:
            line = next((line for line in folder.read_metrics() if line["step"] == saved.state.step), {})
            return _summary(plan, saved.state.parameters, {"step": saved.state.step} | line, None)

        stack.enter_context(_determinism(plan))
        stack.enter_context(_memory_advice(plan))
        job = assemble(plan, saved)
        reporter.header(describe(plan, sum(job.parameters.values())))
        notes = on_first_rank(lambda: folder.begin(plan.to_dict(), steps[0] - 1, damaged))
        if saved is not None:
            notes.append(f"Resuming from {saved.path.name}.")
            notes += [f"Changed {key}: {change}" for key, change in resume.changes(plan, saved.state).items()]
        for note in (*remarks(plan), *notes):
            reporter.note(note)
        run_id = saved.state.run_id if saved else on_first_rank(lambda: os.urandom(8).hex())
        return _train(job, steps, folder, run_id, reporter, time.perf_counter() - started)


def _train(job: Job, steps: range, folder: RunFolder, run_id: str, reporter: Reporter, setup: float) -> Summary:
    plan, rank = job.plan, job.plan.world.rank
    settings = plan.recipe.settings
    info = RunInfo(folder.path, run_id, plan.to_dict(), steps[0]) if rank == 0 else None
    with (
        StopRequest() as stop,
        Journal(info, plan.recipe.loggers, reporter) as journal,
        Saver(
            folder, rank, settings.checkpoint.keep, plan.data.tokenizer, plan.origin.carried if plan.origin else {}
        ) as saver,
    ):

        def record(metrics: Metrics) -> None:
            if not saver.writing:
                # Raises if the last save failed, so that the run does not go on unprotected.
                saver.wait()
            journal.record(metrics)

        def save(step: int) -> None:
            boxes = [*job.model.weights, *job.optimizer.state_boxes()]
            saver.save(_state(job, step, run_id), boxes, last=step == steps[-1])

        reporter.begin(steps, settings.train.steps, plan.step_tokens)
        run_steps(job, steps, record, save, stop.is_set)
        saver.wait()
        summary = _summary(plan, job.parameters, journal.latest, _speed(plan, journal, setup))
        on_first_rank(lambda: replace_text(folder.summary, summary.to_json()))
        reporter.end(summary)
        # All ranks report a signal that any of them got. torchrun takes a node that exits with 0 out of the job.
        signal_number = max(from_all_ranks(stop.signal_number))
    if signal_number and not summary.finished:
        raise Interrupted(signal_number)
    return summary


def _find_checkpoint(folder: RunFolder, world: World) -> tuple[Checkpoint | None, dict[Path, str]]:
    paths, was_saved = on_first_rank(lambda: (list_checkpoints(folder.checkpoints), folder.was_saved))
    if was_saved and not paths:
        raise UserError(
            f"{folder.path} holds a run whose checkpoints are gone. Restore one, or start a run in a new run_dir."
        )
    return newest_whole(paths, world) if paths else (None, {})


def _steps_to_run(plan: Plan, saved: Checkpoint | None, reporter: Reporter) -> range:
    train, done = plan.recipe.settings.train, saved.state.step if saved else 0
    last = min(train.steps, train.stop_at or train.steps)
    if saved is not None and done >= train.steps:
        resume.check_nothing_is_asked_of_finished(plan, saved.state)
        reporter.note(f"{saved.path.parents[1]} is finished, at step {done}. Raise train.steps to extend it.")
    elif done >= last:
        reporter.note(f"The run is at step {done}, and train.stop_at is {last}. Raise or remove it to go on.")
    return range(done + 1, last + 1)


def _state(job: Job, step: int, run_id: str) -> State:
    plan = job.plan
    return State(
        step=step,
        run_id=run_id,
        shape=plan.shape,
        parameters=job.parameters,
        block_layout=plan.block.layout,
        identity=resume.identity(plan),
        recipe=plan.to_dict(),
        mixins={plan.mixin.name: job.optimizer.mixin.state_dict()},
        partitioner=job.partitioner.state_dict(),
        data=plan.data.record(),
    )


def _summary(plan: Plan, parameters: dict[str, int], latest: Mapping[str, Any], speed: Speed | None) -> Summary:
    settings = plan.recipe.settings
    losses = latest.get("loss"), latest.get("val_loss")
    return Summary(settings.run_dir, latest["step"], settings.train.steps, *losses, sum(parameters.values()), speed)


def _speed(plan: Plan, journal: Journal, setup: float) -> Speed:
    rate = plan.step_tokens / statistics.median(journal.step_seconds)
    flops, peak = rate * plan.shape.flops_per_token / plan.world.size, plan.device.peak_flops
    memory = max(from_all_ranks(peak_memory(plan.device)))
    return Speed(setup, rate, flops, flops / peak if peak else None, memory, journal.skipped)


@contextmanager
def _determinism(plan: Plan) -> Iterator[None]:
    """Switch a GPU to its deterministic algorithms, for the launch only."""
    if plan.device.type == "cpu" or not plan.deterministic or torch.are_deterministic_algorithms_enabled():
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextmanager
def _memory_advice(plan: Plan) -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise RunError(
            f"Out of memory at {plan.micro_batch} sample(s) a pass. Lower train.micro_batch, set "
            f"train.activation_checkpointing=true, or use more ranks; the run stays the same.\n{error}"
        ) from error
