"""One launch of a run, as each rank lives it: take the folder, resume or begin, train, and sum up."""

import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch

from turnout.base.collective import from_all_ranks, on_first_rank
from turnout.base.errors import Interrupted
from turnout.base.hardware import find_device, peak_memory
from turnout.checkpoints.origin import with_base
from turnout.checkpoints.saver import Saver
from turnout.contracts.logger import RunInfo
from turnout.launch.bucket import run_folder
from turnout.launch.journal import Journal
from turnout.launch.rendezvous import joined, world_from_environment
from turnout.launch.reporter import Reporter, Speed, Summary
from turnout.launch.signals import StopRequest
from turnout.launch.start import Start, find_checkpoint, open_origin
from turnout.launch.watch import Watch
from turnout.recipe.recipe import Recipe
from turnout.training import resume
from turnout.training.advice import memory_advice
from turnout.training.assembly import Job, assemble
from turnout.training.branching import starting_point
from turnout.training.callback_run import OpenModel
from turnout.training.callbacks import Callbacks
from turnout.training.clock import Clock
from turnout.training.header import describe, remarks
from turnout.training.health import Health
from turnout.training.ledger import Ledger
from turnout.training.loop import run_steps
from turnout.training.plan import Plan, make_plan


def run_rank(recipe: Recipe, reporter: Reporter, open_model: OpenModel) -> Summary:
    """Train, or resume what is in the recipe's `run_dir`, as one rank of the world that the environment describes."""
    started = time.perf_counter()
    world = world_from_environment()
    device = find_device(recipe.settings.device, world)
    folder = run_folder(recipe.settings.run_dir)
    reporter = reporter if world.rank == 0 else Reporter()
    with joined(world, device, recipe.settings.train.timeout(world.size)), ExitStack() as stack:
        may_write = stack.enter_context(folder.locked()) if world.rank == 0 else lambda: False
        saved, damaged = find_checkpoint(folder, world)
        saved = starting_point(recipe, saved, world)
        saved = saved and with_base(saved, recipe.settings.model.init_from, recipe.registry)
        recipe = resume.continuing(recipe, saved)
        with open_origin(recipe, saved, world) as origin:
            plan = make_plan(recipe, world, device, origin, saved=saved)
            start = Start.of(plan, folder, saved)
            if saved is not None and start.is_idle:
                reporter.note(start.why_idle())
                health = Health(**saved.state.health)
                return _summary(plan, saved.state.parameters, start.line, health, None, start.final_stop)
            stack.enter_context(_determinism(plan))
            with memory_advice(plan):
                job = assemble(plan, saved)
        if saved is not None:
            saved.lock.release()  # It may be pruned now: by this launch, or by a parent that is still running.
        reporter.header(describe(plan, sum(job.parameters.values())))
        set_aside = on_first_rank(lambda: folder.begin(plan.to_dict(), start.first_line - 1, damaged, start.is_new))
        for note in (*remarks(plan), *set_aside, *start.notes()):
            reporter.note(note)
        return _train(job, start, may_write, reporter, open_model, time.perf_counter() - started)


def _train(
    job: Job, start: Start, may_write: Callable[[], bool], reporter: Reporter, open_model: OpenModel, setup: float
) -> Summary:
    plan, rank, folder = job.plan, job.plan.world.rank, start.folder
    run_id = start.state.run_id if start.state else on_first_rank(lambda: os.urandom(8).hex())
    saver = Saver(folder, rank, plan.data.tokenizer, plan.origin.carried if plan.origin else {}, may_write)
    info = RunInfo(folder.desk, run_id, plan.to_dict(), start.first_line) if rank == 0 else None
    journal = Journal(info, plan.recipe.loggers, reporter)
    ledger = Ledger(job, run_id, start.state, start.line, start.recorded, saver, journal)
    callbacks = Callbacks(job, ledger, open_model, journal.note)
    reporter.begin(range(start.first_line, start.steps.stop), plan.recipe.settings.train.steps, plan.step_tokens)
    with (
        saver,
        closing(callbacks),
        StopRequest() as stop,
        Watch(plan, ledger, journal, stop) as watch,
        memory_advice(plan),
    ):
        run_steps(job, start.steps, ledger, Clock(plan.recipe.settings, rank, stop.is_set, setup), callbacks)
        ledger.close(step := ledger.latest["step"], failed=False, idle=True)
        callbacks.end(step)
        ledger.sum_up()
        speed, reason = _speed(plan, journal, setup), callbacks.stop_reason or start.final_stop
        summary = _summary(plan, job.parameters, ledger.latest, ledger.health, speed, reason)
        if rank == 0 and (warning := folder.write_summary(summary)):
            reporter.note(warning)
        complete = summary.finished and ("val_loss" in ledger.latest or not plan.evaluates(step))
        reporter.end(summary, complete=complete)
        # All ranks report a signal that any of them got. torchrun takes a node that exits with 0 out of the job.
        signal_number = max(from_all_ranks(0 if complete else stop.signal_number))
        watch.saved = True
        journal.close(128 + signal_number if signal_number else 0)
    if signal_number:
        raise Interrupted(signal_number)
    return summary


def _summary(
    plan: Plan,
    parameters: dict[str, int],
    latest: Mapping[str, Any],
    health: Health,
    speed: Speed | None,
    stop_reason: str | None,
) -> Summary:
    settings, size = plan.recipe.settings, sum(parameters.values())
    losses = latest.get("loss"), latest.get("val_loss")
    diverged_after = health.good_step if health.ends_badly else None
    return Summary(
        settings.run_dir, latest["step"], settings.train.steps, *losses, size, speed, diverged_after, stop_reason
    )


def _speed(plan: Plan, journal: Journal, setup: float) -> Speed:
    rate = plan.step_tokens / statistics.median(journal.step_seconds)
    flops, peak = rate * plan.cost.flops_per_token / plan.world.size, plan.device.peak_flops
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
