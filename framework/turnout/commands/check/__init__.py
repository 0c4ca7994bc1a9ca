"""`turnout check`: validate a recipe and size its run, for hardware that need not be here."""

__lazy_modules__ = ["turnout.commands.check.inspection", "turnout.training.inheritance"]

from pathlib import Path

from turnout.commands.check.inspection import inspect_run
from turnout.commands.check.preflight import Preflight
from turnout.recipe.objects import Settings, as_text
from turnout.training.inheritance import load_run_recipe


def check(
    recipe: str | Path | Settings,
    *overrides: str | Settings,
    nodes: int = 1,
    nproc: int = 1,
    gpu: str | None = None,
    memory: float | None = None,
) -> Preflight:
    """Size a run on `nodes` nodes of `nproc` ranks. Raises `UserError` for whatever `train` would refuse.

    `gpu` names a card, and `memory` is in GiB for each rank. What is not given is as on this machine.
    """
    return inspect_run(load_run_recipe(*as_text(recipe, overrides)), nodes, nproc, gpu, memory)
