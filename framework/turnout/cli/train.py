"""`turnout train`"""

from typing import Annotated

import typer

import turnout
from turnout.base.errors import Interrupted
from turnout.cli.arguments import NprocOption, OverridesArgument, RecipeArgument
from turnout.cli.startup import import_torch


def train(
    recipe: RecipeArgument,
    overrides: OverridesArgument = None,
    nproc: NprocOption = 1,
    nodes: Annotated[int, typer.Option(min=1, help="Rehearse this many nodes on this machine.")] = 1,
    quiet: Annotated[bool, typer.Option("--quiet", help="Print nothing but errors and a divergence.")] = False,
) -> None:
    """Train a recipe, or resume what is in its run_dir."""
    turnout.tune_process()
    if nproc == nodes == 1:
        import_torch()
    try:
        turnout.train(recipe, *(overrides or ()), nproc=nproc, nodes=nodes, quiet=quiet)
    except Interrupted as interruption:
        raise typer.Exit(128 + interruption.signal_number) from None
