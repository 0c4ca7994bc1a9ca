"""What a launch may change about a saved run, and what would make it another run."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from turnout.base.errors import UserError
from turnout.checkpoints.format import Checkpoint, State
from turnout.checkpoints.pretrained import Pretrained
from turnout.recipe.recipe import RECORD, Recipe
from turnout.training.plan import Plan

_NEW_RUN = "To start a new run with these settings, give it its own folder: run_dir=..."
_ABSENT = "(none)"


def identity(plan: Plan) -> dict[str, Any]:
    """The settings that make a run what it is. Data and imported models count by content, so they may move."""
    settings, tokenizer = plan.recipe.settings, plan.data.tokenizer
    return {
        "seed": settings.seed,
        **{f"model.{key}": value for key, value in asdict(plan.shape).items()},
        "model.init_from": plan.origin.fingerprint if plan.origin else None,
        "data.train": plan.data.fingerprint,
        "data.tokenizer": tokenizer.fingerprint if tokenizer else None,
        "data.shuffle": settings.data.shuffle,
        "data.mask_documents": settings.data.mask_documents,
        "train.global_batch": settings.train.global_batch,
        "optimizer": plan.recipe.optimizer.name,
    }


def continuing(recipe: Recipe, saved: Checkpoint | None) -> Recipe:
    """The recipe, with the settings that it leaves at `auto` and that a saved run has decided for good."""
    return recipe


def own_origin(recipe: Recipe, saved: Checkpoint | None) -> Pretrained | None:
    """A saved run in place of the model that it started from, which may since have changed or gone."""
    named = recipe.settings.model.init_from
    if saved is None or named is None or not (recorded := saved.state.recipe["model"]["init_from"]):
        return None
    # A path that no longer exists stays as it was typed, where the record has it in full.
    gone = not os.path.isabs(named) and recorded.endswith(os.sep + os.path.normpath(named).lstrip("./"))  # noqa: PTH117
    return Pretrained.of(saved, saved.state.identity["model.init_from"]) if recorded == named or gone else None


def check_same_run(plan: Plan, state: State) -> None:
    if different := _differences(state.identity, identity(plan)):
        for key in {"data.train", "data.tokenizer", "model.init_from"} & different.keys():
            different[key] = "its content differs" + (", or the part held out" if key == "data.train" else "")
        lines = [f"  {key}: {change}" for key, change in different.items()]
        heading = f"{plan.recipe.settings.run_dir} holds a run at step {state.step}, and this would be another run:"
        raise UserError("\n".join([heading, *lines, _NEW_RUN]))


def changes(plan: Plan, state: State) -> dict[str, str]:
    """Each key that this launch sets otherwise than the one that saved, as `old -> new`."""
    different = _differences(flatten(state.recipe), flatten(plan.to_dict()))
    return {key: change for key, change in different.items() if key != "run_dir" and not key.startswith(RECORD)}


def check_nothing_is_asked_of_finished(plan: Plan, state: State) -> None:
    """A finished run cannot apply a changed setting, so it says so. What the hardware decides is no change."""
    asked = flatten(plan.recipe.to_dict())
    different = [
        f"  {key}: {change}"
        for key, change in changes(plan, state).items()
        if asked.get(key, "auto") != "auto" and not key.startswith(("train.stop_at", "data.train", "plugins"))
    ]
    if different:
        heading = f"{plan.recipe.settings.run_dir} is finished, at step {state.step}, and these settings changed:"
        raise UserError("\n".join([heading, *different, _NEW_RUN, "To extend this one, raise train.steps."]))


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    pairs = {key: (old.get(key, _ABSENT), new.get(key, _ABSENT)) for key in {**old, **new}}
    return {key: f"{before} -> {after}" for key, (before, after) in pairs.items() if before != after}


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat
