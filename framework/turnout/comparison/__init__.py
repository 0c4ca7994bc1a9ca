"""`turnout compare`: run the variants of a recipe, or read finished runs, and report how they differ.

The command line is these two functions and nothing more. They import torch only when they are called.
"""

from collections.abc import Sequence
from pathlib import Path

from turnout.comparison.report import Comparison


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
    from turnout.comparison.session import compare_variants

    axes = [vary] if isinstance(vary, str) else vary
    return compare_variants(str(recipe), overrides, axes, Path(out).expanduser(), nproc, seeds, quiet=quiet)


def compare_runs(*runs: str | Path, out: str | Path, quiet: bool = False) -> Comparison:
    """Report on run folders, with the first as the baseline. They are only read."""
    from turnout.comparison.session import compare_folders

    return compare_folders([Path(run).expanduser() for run in runs], Path(out).expanduser(), quiet=quiet)
