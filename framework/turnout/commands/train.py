"""Training from Python. The command line is this and nothing more."""

__lazy_modules__ = [
    "turnout.commands.live_model",
    "turnout.launch.display",
    "turnout.launch.rank",
    "turnout.recipe.objects",
    "turnout.training.inheritance",
]

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from turnout.commands.live_model import live_model
from turnout.launch.display import reporter_for_stdout
from turnout.launch.launcher import hand_back, launch
from turnout.launch.process import tuned_meanwhile
from turnout.launch.rank import run_rank
from turnout.launch.reporter import Reporter, Summary
from turnout.recipe.objects import as_text
from turnout.registry.discovery import refuse_while_importing
from turnout.training.inheritance import load_run_recipe


def train(
    recipe: str | Path | Mapping[str, Any],
    *overrides: str | Mapping[str, Any],
    nproc: int = 1,
    nodes: int = 1,
    quiet: bool = False,
) -> Summary:
    """Train a recipe, or resume what is in its `run_dir`.

    `recipe` is a file, a built-in recipe's name or a dict, and each override is `dotted.key=value` or a dict. A dict
    may hold components as objects or classes. With `nproc`, that many local ranks do the work, and `nodes` rehearses a
    cluster by starting that many groups of them.

    Raises `UserError` for a mistake, and `RunError` if the run fails. A signal such as Ctrl-C raises
    `KeyboardInterrupt`. Whatever ends the run, its last good step is saved first if that can be done.
    """
    refuse_while_importing()
    texts = [override for override in overrides if isinstance(override, str)]
    if isinstance(recipe, Mapping) or len(texts) < len(overrides):  # A launcher that has only text needs no torch.
        recipe, texts = as_text(recipe, overrides)
    if (nodes, nproc) != (1, 1):
        arguments = ["train", *(["--quiet"] if quiet else []), "--", str(recipe), *texts]
        return Summary.from_json(launch(arguments, nproc, nodes))

    with tuned_meanwhile():
        reporter = Reporter() if quiet else reporter_for_stdout()
        summary = run_rank(load_run_recipe(recipe, texts), reporter, lambda *model: live_model(*model))
    if quiet and summary.diverged_after is not None and os.environ.get("RANK", "0") == "0":
        warnings.warn(f"The run in {summary.run_dir} has diverged after step {summary.diverged_after}.", stacklevel=2)
    hand_back(summary.to_json())
    return summary
