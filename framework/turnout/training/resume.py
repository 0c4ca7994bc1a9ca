"""What a launch may change about a saved run, and what would make it another run."""

from collections.abc import Mapping
from datetime import date
from typing import Any

from turnout.base.errors import UserError
from turnout.checkpoints.format import Checkpoint, State
from turnout.checkpoints.origin import is_same_reference
from turnout.checkpoints.pretrained import Pretrained
from turnout.contracts.shape import ModelShape
from turnout.data.held_out import check_unchanged, with_data_settings
from turnout.data.overlap import overlap_with
from turnout.data.record import trained_stretches
from turnout.recipe.recipe import RECORD, Recipe
from turnout.recipe.sizes import FREE_IN_A_BRANCH
from turnout.training.plan import Plan

_NEW_RUN = (
    "To start a new run with these settings, give it its own folder: run_dir=... With branch_from naming this run, "
    "the new one goes on from its checkpoint, and may change the data, the batch, the context and the schedule."
)
_PINNED_DATA = ("data.tokenizer", "data.shuffle")
_BY_CONTENT = {"data.tokenizer", "model.init_from"}
_READ_OTHERWISE = (
    "If the files are unchanged, the version that began this run misread them: it took tables, indexes, headers and "
    "side files for data. To go on from its weights, name this run as model.init_from in a new one."
)
_OR_ITS_USE = ", or the part held out, or the tokens that have a loss"
_ABSENT = "(none)"
PINNED_BY_CONTENT = ("data.start_token", "data.start_of_document")
"""Where these matter they are part of the data's fingerprint."""


def identity(plan: Plan) -> dict[str, Any]:
    """The settings that make a run what it is. Data and imported models count by content, so they may move."""
    settings, tokenizer = plan.recipe.settings, plan.data.tokenizer
    return {
        "seed": settings.seed,
        **_shape_keys(plan.shape),
        "model.init_from": plan.origin.fingerprint if plan.origin and settings.model.init_from else None,
        "data.train": plan.data.fingerprint,
        "data.tokenizer": tokenizer.fingerprint if tokenizer else None,
        "data.shuffle": settings.data.shuffle,
        "data.mask_documents": settings.data.mask_documents,
        "train.global_batch": settings.train.global_batch,
        "optimizer": plan.recipe.optimizer.name,
        **_tuning_keys(plan.recipe),
    }


def _tuning_keys(recipe: Recipe) -> dict[str, Any]:
    """None at all for a run that trains every weight, as in checkpoints of earlier versions."""
    keys = flatten(recipe.adapter.to_dict(), "adapter.") if recipe.adapter else {}
    return keys | ({"train.freeze": sorted(freeze)} if (freeze := recipe.settings.train.freeze) else {})


def _shape_keys(shape: ModelShape) -> dict[str, Any]:
    return {f"model.{key}": value for key, value in shape.to_dict().items()}


def continuing(recipe: Recipe, saved: Checkpoint | None) -> Recipe:
    """The recipe, with the settings that it leaves at `auto` and that a saved run has decided for good."""
    if saved is None:
        return recipe
    if recipe.settings.data.start_token == "auto" and saved.tokenizer is not None:
        recipe = with_data_settings(recipe, start_token=bool(saved.tokenizer.start))
    if (
        recipe.settings.data.chat_date == "auto"
        and (day := saved.state.recipe["data"].get("chat_date", "auto")) != "auto"
    ):
        recipe = with_data_settings(recipe, chat_date=date.fromisoformat(day))
    if saved.state.adaptation is not None:
        recipe = recipe.also_training(saved.state.adaptation.adapter["also_train"])
    return with_saved_masks(recipe, saved.state)


def with_saved_masks(recipe: Recipe, state: State) -> Recipe:
    """Masks follow the start token as they did in a saved run. In one of format 1 they followed none."""
    if recipe.settings.data.start_of_document != "auto":
        return recipe
    return with_data_settings(recipe, start_of_document=state.recipe["data"].get("start_of_document"))


def own_origin(recipe: Recipe, saved: Checkpoint | None) -> Pretrained | None:
    """A saved run in place of the model that it started from, which may since have changed or gone."""
    named = recipe.settings.model.init_from
    if saved is None or named is None or not (saved.load_base or is_same_reference(named, saved.state)):
        return None
    return Pretrained.of(saved, saved.state.identity["model.init_from"])


def check_same_run(plan: Plan, state: State) -> None:
    different = _other_identity(plan, state)
    different.pop("data.train", None)
    if not plan.data.is_as_recorded(state.data | {"train": state.identity["data.train"]}, "train"):
        different["data.train"] = f"its content differs{_OR_ITS_USE}"
    if different:
        lines = [f"  {key}: {change}" for key, change in different.items()]
        heading = f"{plan.recipe.settings.run_dir} holds a run at step {state.step}, and this would be another run:"
        if "data.train" in different and "val" not in state.data:
            lines.append(_READ_OTHERWISE)
        raise UserError("\n".join([heading, *lines, _NEW_RUN]))
    if stream := plan.data.findings.changed(state.data, "data.train"):
        raise plan.recipe.error(
            "data.train", f"the content of {stream.name} differs from what the run trained on. Restore it. {_NEW_RUN}"
        )
    # Other validation data may be named on purpose, but the same name must not stand for other tokens.
    if plan.recipe.settings.data.val and plan.recipe.to_dict()["data"]["val"] == state.recipe["data"]["val"]:
        check_unchanged(plan.data, state.data)


def check_can_branch(plan: Plan, state: State) -> None:
    """Given the parent's checkpoint."""
    free = {"train.global_batch", *(f"model.{key}" for key in FREE_IN_A_BRANCH)}
    if lines := [
        f"  {key}: {change}"
        for key, change in _other_identity(plan, state).items()
        if key in _PINNED_DATA or not (key in free or key.startswith("data."))
    ]:
        remedy = "Leave them out. To take only the weights, name the run as model.init_from instead."
        raise plan.recipe.error(
            "branch_from", "\n".join(["a branch keeps these as its parent had them:", *lines, remedy])
        )
    if pair := overlap_with(trained_stretches(state.data), plan.data.held_out):
        raise plan.recipe.error(
            "data.val" if plan.recipe.settings.data.val else "data.val_fraction",
            f"the parent trained on tokens of {pair[1].name} that the branch holds out, so their loss would be no "
            "validation loss. Hold out what the parent did, or other data.",
        )
    plan.data.findings.inherit(state.data)


def _other_identity(plan: Plan, state: State) -> dict[str, str]:
    # The saved shape has the defaults of any fields that were added since.
    different = _differences(state.identity | _shape_keys(state.shape), identity(plan))
    return different | dict.fromkeys(_BY_CONTENT & different.keys(), "its content differs")


def changes(plan: Plan, state: State) -> dict[str, str]:
    """Each key that this launch sets otherwise than the one that saved, as `old -> new`."""
    old = flatten(state.recipe)
    different = _differences(old, flatten(plan.to_dict()))
    # A key that the saving version did not have is no change, unless it came with another component.
    return {
        key: change
        for key, change in different.items()
        if key not in ("run_dir", "branch_from")
        and not key.startswith((RECORD, *PINNED_BY_CONTENT))
        and (key in old or f"{key.partition('.')[0]}.name" in different)
    }


def check_nothing_is_asked_of_finished(plan: Plan, state: State) -> None:
    """A finished run cannot apply a changed setting, so it says so. What the hardware decides is no change."""
    asked = flatten(plan.recipe.to_dict())
    different = [
        f"  {key}: {change}"
        for key, change in changes(plan, state).items()
        if asked.get(key, "auto") != "auto"
        and not key.startswith(("train.stop_at", "train.max_minutes", "data.train", "plugins"))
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
