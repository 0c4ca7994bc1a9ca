"""How many steps a run has, from a budget in other terms, and the schedule over them."""

from dataclasses import replace

from turnout.checkpoints.blocks import choose_component
from turnout.checkpoints.format import State
from turnout.checkpoints.lineage import Progress
from turnout.data.corpus import Data
from turnout.recipe.recipe import Recipe
from turnout.registry.discovery import Registry


def with_length_decided(recipe: Recipe, data: Data, before: Progress, saved: State | None) -> Recipe:
    """The recipe with its `train.steps`, and with each `auto` of its schedule decided.

    A branch counts on from `before`, so its budget includes what its parent had spent.
    """
    settings, train = recipe.settings, recipe.settings.train
    key, steps = _budget(recipe, data, before)
    if train.tokens is not None and train.epochs is not None:
        raise recipe.error("train.epochs", "train.tokens also sets the length of the run. Give only one of them.")
    if "steps" in train.model_fields_set and steps != train.steps:
        raise recipe.error(key, f"that is {steps:,} steps, and train.steps is {train.steps:,}. Give only one of them.")
    if steps <= before.step:
        raise recipe.error(
            key,
            f"the branch point is at step {before.step:,}, after {before.tokens:,} tokens, and that leaves nothing to "
            "train. A branch counts on from there: raise this, or branch from an earlier checkpoint.",
        )
    settings = settings.model_copy(update={"train": train.model_copy(update={"steps": steps})})
    return _with_schedule_decided(replace(recipe, settings=settings), saved)


def _budget(recipe: Recipe, data: Data, before: Progress) -> tuple[str, int]:
    """The key that sets the run's length, and the first step that reaches it."""
    train = recipe.settings.train
    if train.tokens is not None:
        return "train.tokens", before.step - (before.tokens - train.tokens) // (train.global_batch * data.seq_len)
    if train.epochs is not None:
        if not data.train:
            raise recipe.error("train.epochs", "nothing tells how long an epoch is. Set data.train.")
        if len(data.train) > 1 and recipe.settings.data.train[0].weight is not None:
            raise recipe.error(
                "train.epochs",
                "weights repeat some sources more than others. Leave them out, or set train.steps or train.tokens.",
            )
        return "train.epochs", before.step - (data.start.samples - (data.last_position or 0)) // train.global_batch
    return "train.steps", train.steps


def _with_schedule_decided(recipe: Recipe, saved: State | None) -> Recipe:
    steps, options = recipe.settings.train.steps, recipe.schedule.options
    before = saved.recipe["schedule"] if saved else {}
    if saved is not None:
        other_length = saved.is_branch_point and steps != saved.recipe["train"]["steps"]
        if other_length or recipe.schedule.offer.qualified_name != before["name"]:
            options = options.taking_over(saved.step, _factor_at(saved, recipe.registry))
    return replace(recipe, schedule=replace(recipe.schedule, options=options.for_run(steps, before)))


def _factor_at(saved: State, registry: Registry) -> float:
    """From the saved step's metrics, so that its schedule need not be at hand. Format 1 has none."""
    recipe = saved.recipe
    if saved.metrics:
        return float(saved.metrics["lr"] / (recipe["optimizer"]["lr"] or 1))
    schedule = choose_component("schedule", recipe["schedule"], registry).options
    return float(schedule.factor(saved.step, recipe["train"]["steps"]))
