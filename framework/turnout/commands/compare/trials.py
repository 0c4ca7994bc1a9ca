"""Each variant at each seed: checked before anything trains, and given a folder that only the same trial can have."""

import hashlib
import json
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from turnout.base.errors import UserError
from turnout.base.hardware import World, find_device
from turnout.base.locations import shipped
from turnout.commands.compare.variants import Variant
from turnout.commands.opening import given_keys
from turnout.recipe.recipe import SINGLE_KINDS, Recipe
from turnout.training.branching import plan_ahead
from turnout.training.plan import Plan
from turnout.training.resume import identity

_CODE_SUFFIXES = (".py", ".h", ".hpp", ".c", ".cpp", ".cu", ".cuh", ".so")


class Unread(UserError):
    """A key is varied to no effect, which makes the whole comparison a mistake."""


@dataclass(frozen=True)
class Launch:
    nodes: int
    stop: int
    """The last step that it runs."""


@dataclass(frozen=True)
class Trial:
    """One run of a comparison."""

    variant: Variant
    recipe: dict[str, Any]
    """As it was when the comparison began."""
    seed: int
    folder: Path
    launches: tuple[Launch, ...]


def plan_trials(variant: Variant, recipe: Recipe, seeds: int, runs: Path) -> list[Trial]:
    """A trial for each seed. Raises `UserError` if any launch of the variant would be refused."""
    state: dict[str, Any] = {}
    for nodes in variant.nodes:
        world = World(nodes, variant.nproc)
        # Simulated nodes share this machine, which needs a device for each of their ranks.
        device = find_device(recipe.settings.device, World(1, world.size))
        plan = plan_ahead(recipe, world, replace(device, present=False))
        state = plan.partitioner(state).state_dict()
    train, first, parts = plan.recipe.settings.train, plan.before.step, len(variant.nodes)
    if (steps := min(train.steps, train.stop_at or train.steps) - first) < parts:
        raise UserError(f"nodes: {parts} launches need a step each, and the run has {steps}. Raise train.steps.")
    launches = tuple(Launch(nodes, first + steps * (index + 1) // parts) for index, nodes in enumerate(variant.nodes))
    if plan.parent and seeds > 1:
        raise UserError("--seeds: a branch keeps its parent's seed. Branch from a parent of each seed instead.")

    varied = {key for override in variant.overrides for key in given_keys([override])}
    if unread := [key for key in plan.unread_keys if any(f"{other}.".startswith(f"{key}.") for other in varied)]:
        raise Unread(
            f"--vary {unread[0]}: the block {recipe.block.name} never reads it, so the variants would not differ."
        )

    key = _digest(json.dumps([variant.settings, variant.nproc, _conditions(plan)]).encode())
    slug = re.sub(r"[^A-Za-z0-9.=+]+", "-", variant.name).strip("-.")[:80]
    numbers = range(recipe.settings.seed, recipe.settings.seed + seeds)
    return [Trial(variant, recipe.to_dict(), seed, runs / f"{slug}-seed{seed}-{key}", launches) for seed in numbers]


def _conditions(plan: Plan) -> dict[str, Any]:
    """All that could change a trial's losses or its speed. Data and code count by their content."""
    recipe = plan.recipe
    choices = [*(getattr(recipe, kind) for kind in SINGLE_KINDS), plan.mixin]
    packages = {base.__module__.partition(".")[0] for choice in choices for base in type(choice.options).__mro__[:-1]}
    files = [Path(reference) for reference in recipe.plugins if reference.endswith(".py")]
    return {
        "recipe": plan.to_dict() | {"run_dir": None},
        "identity": identity(plan),
        "validation": plan.data.validation_fingerprint,
        "code": [*map(_package_digest, sorted(packages - {"pydantic", "abc", "typing"})), _code_digest(files)],
        "kernels": _code_digest([shipped("csrc")]),
    }


@cache
def _package_digest(name: str) -> str:
    module = sys.modules.get(name)
    places = getattr(module, "__path__", None) or filter(None, [getattr(module, "__file__", None)])
    return _code_digest([Path(place) for place in places])


def _code_digest(places: Sequence[Path]) -> str:
    files: Iterable[Path] = (file for place in places for file in [place, *sorted(place.rglob("*"))])
    return _digest(b"\0".join(file.read_bytes() for file in files if file.suffix in _CODE_SUFFIXES and file.is_file()))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:10]
