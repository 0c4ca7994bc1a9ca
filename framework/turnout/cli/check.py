"""`turnout check`"""

__lazy_modules__ = ["turnout.commands.check.wording", "turnout.launch.display"]

from typing import Annotated

import typer

import turnout
from turnout.base.errors import UserError
from turnout.cli.arguments import JsonOption, NprocOption, OverridesArgument, RecipeArgument
from turnout.cli.startup import import_torch
from turnout.commands.check.wording import rows
from turnout.launch.display import reporter_for_stdout


def check(
    recipe: RecipeArgument,
    overrides: OverridesArgument = None,
    nodes: Annotated[int, typer.Option(min=1, help="Nodes in the cluster.")] = 1,
    nproc: NprocOption = 1,
    gpu: Annotated[str | None, typer.Option(metavar="NAME", help="Each rank's card, such as H100.")] = None,
    memory: Annotated[float | None, typer.Option(metavar="GB", help="Each rank's memory, in GiB.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Validate a recipe and size its run, for a cluster that need not be here."""
    import_torch()
    found = turnout.check(recipe, *(overrides or ()), nodes=nodes, nproc=nproc, gpu=gpu, memory=memory)
    if as_json:
        print(found.to_json())
    else:
        reporter = reporter_for_stdout()
        reporter.header(rows(found))
        for note in found.notes:
            reporter.note(note)
    # This machine's memory is only a guess at the target's, so it fails no check.
    if found.fits is False and (gpu is not None or memory is not None):
        raise UserError("the run does not fit in the target's memory. The report says what takes it, and what to try.")
