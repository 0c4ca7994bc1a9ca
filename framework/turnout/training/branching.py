"""`branch_from`. A branch's first launch resumes its parent's checkpoint under a new identity, in its own folder."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from turnout.base.collective import on_first_rank
from turnout.base.errors import UserError
from turnout.base.hardware import Device, World, find_device
from turnout.checkpoints.format import Checkpoint, list_checkpoints, step_of
from turnout.checkpoints.lineage import Parent, Progress
from turnout.checkpoints.pretrained import Pretrained, open_run
from turnout.data.corpus import Data, open_data
from turnout.recipe.document import Origin, as_node
from turnout.recipe.merging import BASE
from turnout.recipe.recipe import Recipe, load_recipe
from turnout.training import resume
from turnout.training.inheritance import bequest, is_branch_from, newest_state
from turnout.training.plan import Plan, make_plan


def starting_point(recipe: Recipe, saved: Checkpoint | None, world: World | None = None) -> Checkpoint | None:
    """The checkpoint that a launch goes on from, given the newest in its own folder."""
    named, run_dir = recipe.settings.branch_from, recipe.settings.run_dir
    if saved is not None:
        state = saved.state
        if not (is_branch_from(state, named, run_dir) if named else state.parent is None):
            kind = f"a branch from {state.parent.path}" if state.parent else "a run that is no branch"
            remedy = "Give the branch a folder of its own: run_dir=..." if named else "Name that to resume it."
            raise recipe.error("branch_from", f"{run_dir} holds {kind}, at step {state.step}. {remedy}")
        return saved
    if named is None:
        return None
    if run_dir.is_relative_to(named.parents[1] if named.parent.name == "checkpoints" else named):
        raise recipe.error("run_dir", f"{run_dir} is in the parent's folder. Give the branch one of its own.")
    return _branch_point(recipe, named, world)


def plan_ahead(recipe: Recipe, world: World, device: Device, open_data: Callable[..., Data] = open_data) -> Plan:
    """The plan of a launch that is not made here. Raises `UserError` for a branch that would be refused."""
    named, run_dir = recipe.settings.branch_from, recipe.settings.run_dir
    if named is None:
        return make_plan(recipe, world, device, open_data=open_data)
    begun = (own := newest_state(run_dir)) is not None and is_branch_from(own, named, run_dir)
    saved = open_run(run_dir) if begun else _branch_point(recipe, named, None)
    recipe = resume.continuing(recipe, saved)
    plan = make_plan(recipe, world, device, resume.own_origin(recipe, saved), open_data, saved)
    if not begun:
        resume.check_can_branch(plan, saved.state)
    return plan


def _branch_point(recipe: Recipe, named: Path, world: World | None) -> Checkpoint:
    """The parent's checkpoint, as the branch would have saved it before its first step."""
    try:
        saved = open_run(named, world)
    except UserError as error:
        raise recipe.error("branch_from", f"{error}{_checkpoints_beside(named)}") from error
    state = saved.state
    progress = state.progress or _reckoned(recipe, saved)
    parent = Parent(path=str(saved.path), run_id=state.run_id, progress=progress, inherited=bequest(state))
    run_id = on_first_rank(lambda: os.urandom(8).hex())
    # Other data has another loss, so what the parent's loss did says nothing of the branch's.
    fresh = {"run_id": run_id, "parent": parent, "progress": progress, "health": {}, "callbacks": {}}
    return replace(saved, state=state.model_copy(update=fresh))


def _checkpoints_beside(named: Path) -> str:
    steps = [step_of(path) for path in list_checkpoints(named.parent)]
    return f" {named.parent} has the steps {', '.join(map(str, steps[-20:]))}." if steps else ""


def _reckoned(recipe: Recipe, saved: Checkpoint) -> Progress:
    """For a checkpoint of a version that did not record it. The data is the branch's, or else where it was."""
    state = saved.state
    layer: dict[str, Any] = bequest(state) | {"model": state.shape.to_dict(), "plugins": list(recipe.plugins)}
    for sources in (recipe.to_dict()["data"]["train"], layer["data"]["train"]):
        with suppress(UserError):
            node = as_node(layer | {"data": layer["data"] | {"train": sources}}, Origin(str(saved.path), Path.cwd()))
            as_trained = resume.continuing(load_recipe(BASE, between=[node]), saved)
            plan = make_plan(as_trained, World(), find_device("cpu"), Pretrained.of(saved))
            if plan.data.fingerprint == state.identity["data.train"]:
                return plan.progress(state.step, 0.0)
    raise recipe.error(
        "branch_from",
        f"{saved.path} is from an earlier version, which did not record its place in the data, and its data is no "
        "longer where it was. Branch from it for a step with that data as data.train, and then from that branch.",
    )
