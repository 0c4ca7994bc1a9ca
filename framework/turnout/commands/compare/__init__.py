"""`turnout compare`: run the variants of a recipe, or read finished runs, and report how they differ.

The command line is these two functions and nothing more. They import torch only when they are called.
"""

__lazy_modules__ = ["turnout.commands.compare.study"]

from collections.abc import Sequence
from pathlib import Path

from turnout.base.storage import any_path
from turnout.commands.compare.comparison import Comparison
from turnout.commands.compare.study import compare_folders, compare_variants


def compare(
    recipe: str | Path,
    *overrides: str,
    vary: Sequence[str] = (),
    out: str | Path,
    nproc: int = 1,
    seeds: int = 1,
    quiet: bool = False,
) -> Comparison:
    """Train every combination of the values in `vary`, each `KEY=A,B`, and write the report under `out`.

    What an earlier call with the same settings finished there is kept, and the rest resumes. A variant that fails is
    in the result's `failed`. Raises `UserError` for a mistake, before anything trains.
    """
    axes = [vary] if isinstance(vary, str) else vary
    return compare_variants(str(recipe), overrides, axes, any_path(out), nproc, seeds, quiet=quiet)


def compare_runs(*runs: str | Path, out: str | Path, quiet: bool = False) -> Comparison:
    """Report on run folders, with the first as the baseline. They are only read."""
    return compare_folders([any_path(run) for run in runs], any_path(out), quiet=quiet)
