"""`turnout compare`"""

__lazy_modules__ = ["turnout.launch.folder"]

import signal
from typing import Annotated

import typer

import turnout
from turnout.base.errors import Interrupted, UserError
from turnout.base.storage import any_path
from turnout.cli.arguments import NprocOption
from turnout.launch.folder import RunFolder


def compare(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="RECIPE [KEY=VALUE]... | RUN RUN...",
            help="A recipe and the overrides that all variants share, or finished run folders.",
            show_default=False,
        ),
    ],
    out: Annotated[str, typer.Option(metavar="DIR", help="Where the runs and the report go.", show_default=False)],
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=A,B",
            help="A recipe key, nproc or nodes, and its values. Repeat it for a grid. KEY+KEY sets two keys alike, "
            "and nodes=2:3 resumes halfway on another node count.",
        ),
    ] = None,
    nproc: NprocOption = 1,
    seeds: Annotated[int, typer.Option(min=1, help="Run each variant with this many seeds, to measure noise.")] = 1,
) -> None:
    """Run variants of a recipe on the same seed and data, or read finished runs, and report the differences."""
    first, *others = arguments
    try:
        if not _names_runs(first, others, varied=bool(vary) or seeds > 1):
            result = turnout.compare(first, *others, vary=vary or (), out=out, nproc=nproc, seeds=seeds)
        elif vary or nproc > 1 or seeds > 1:
            raise UserError(f"{first} is a run folder, and --vary, --nproc and --seeds need a recipe. Leave them out.")
        else:
            result = turnout.compare_runs(*arguments, out=out)
    except KeyboardInterrupt as interruption:
        typer.echo("Stopped. The same command resumes the comparison.", err=True)
        number = interruption.signal_number if isinstance(interruption, Interrupted) else signal.SIGINT
        raise typer.Exit(128 + number) from None
    if result.failed:
        raise typer.Exit(1)


def _names_runs(first: str, others: list[str], *, varied: bool) -> bool:
    """A folder may share its name with a built-in recipe, so where something is varied only a run counts."""
    if varied:
        return RunFolder(any_path(first)).metrics.exists()
    return any(any_path(word).is_dir() or "=" not in word for word in others) or any_path(first).is_dir()
