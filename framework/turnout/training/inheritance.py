"""A branch's recipe: what it leaves out is as its parent had it, as far as that decides the curve."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from turnout.checkpoints.blocks import without_kernels
from turnout.checkpoints.format import MANIFEST, State, list_checkpoints
from turnout.checkpoints.store import CheckpointStore
from turnout.recipe.document import Node, Origin, as_node
from turnout.recipe.recipe import Recipe, load_recipe

_SECTIONS = (
    "seed",
    "data",
    "eval",
    "precision",
    "mixin",
    "block",
    "adapter",
    "partitioner",
    "loss",
    "optimizer",
    "schedule",
)
_KEYS = {"model": ("init_from", "dropout"), "train": ("steps", "tokens", "epochs", "global_batch", "clip", "freeze")}
"""The model's other keys, and its tokenizer, come with its weights."""


def load_run_recipe(reference: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """As `load_recipe`, for a run that may be a branch."""
    return load_recipe(reference, overrides, inherited=_layer)


def bequest(state: State) -> dict[str, Any]:
    """What a branch inherits from a checkpoint. One of an earlier version knows only its resolved recipe."""
    written = state.written or {
        key: without_kernels(value) if isinstance(value, dict) else value for key, value in state.recipe.items()
    }
    layer = {key: written[key] for key in _SECTIONS if key in written}
    for section, keys in _KEYS.items():
        layer[section] = {key: value for key, value in written.get(section, {}).items() if key in keys}
    return layer | {"data": {key: value for key, value in layer["data"].items() if key != "tokenizer"}}


def is_branch_from(state: State, named: Path, run_dir: Path) -> bool:
    """Whether a saved run is the branch that `branch_from` asks for. Either may have moved, and the parent gone."""
    if (parent := state.parent) is None:
        return False
    recorded = state.recipe["branch_from"]
    if recorded == str(named) or os.path.relpath(recorded, state.recipe["run_dir"]) == os.path.relpath(
        str(named), str(run_dir)
    ):
        return True
    found = newest_state(named)
    same_step = found is not None and (found.step == parent.progress.step or not (named / MANIFEST).exists())
    return found is not None and found.run_id == parent.run_id and same_step


def newest_state(path: Path) -> State | None:
    """Of a run, or of the checkpoint that the path names. It is not verified."""
    for checkpoint in (
        [path] if (path / MANIFEST).is_file() else list_checkpoints(CheckpointStore(path).checkpoints)[::-1]
    ):
        with suppress(OSError, ValueError, RecursionError):
            return State.read(checkpoint)
    return None


def _layer(branch_from: Path, run_dir: Path) -> Node | None:
    """None if there is no parent to be found. The launch says why, if it needs one."""
    own = newest_state(run_dir)
    if own is not None and own.parent is not None and is_branch_from(own, branch_from, run_dir):
        layer = own.parent.inherited
    elif (parent := newest_state(branch_from)) is not None:
        layer = bequest(parent)
    else:
        return None
    return as_node(layer, Origin(f"inherited from {branch_from}", Path.cwd()))
