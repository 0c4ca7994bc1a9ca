"""`turnout plugins`: list, describe, scaffold and test components."""

__lazy_modules__ = ["turnout.recipe.descriptions", "turnout.registry.scaffold", "turnout.testing"]

import textwrap
from pathlib import Path
from typing import Annotated

import typer

from turnout.base.terminal import printable
from turnout.recipe.descriptions import describe_options, summary_of
from turnout.registry.discovery import Registry
from turnout.registry.hooks import CONTRACTS
from turnout.registry.scaffold import usage, write_package
from turnout.testing import check_component, load_component

plugins = typer.Typer()

Kind = Annotated[str, typer.Argument(metavar="KIND", help=f"One of {', '.join(CONTRACTS)}.", show_default=False)]
Name = Annotated[str, typer.Argument(metavar="NAME", help="A name, or plugin/name.", show_default=False)]
Files = Annotated[
    list[str] | None,
    typer.Option("--plugin", metavar="FILE", help="Also load this unpackaged plugin, and run its code."),
]


def registry_with(files: list[str] | None) -> Registry:
    registry = Registry.installed()
    for file in files or ():
        registry = registry.with_module(file)
    return registry


@plugins.callback(invoke_without_command=True)
def listing(context: typer.Context, files: Files = None) -> None:
    """List the components that recipes can select, or work on one."""
    if context.invoked_subcommand is not None:
        return
    registry = registry_with(files)
    rows = {}
    for offer in registry.offers:
        clashes = sum(other.answers_to(offer.component.name) for other in registry.of_kind(offer.kind)) > 1
        summary = offer.component.summary + (" (offered more than once: use this full name)" if clashes else "")
        rows[offer] = (offer.qualified_name if clashes else offer.component.name, offer.origin, summary)
    widths = [max((len(row[column]) for row in rows.values()), default=0) for column in (0, 1)]
    for kind in CONTRACTS:
        typer.secho(kind, bold=True)
        for name, origin, summary in map(rows.__getitem__, registry.of_kind(kind)):
            print(printable(f"  {name:<{widths[0]}}  {origin:<{widths[1]}}  {summary}"))
    for failure in registry.failures:
        typer.secho(printable(str(failure)), fg="yellow")


@plugins.command()
def show(kind: Kind, name: Name, files: Files = None) -> None:
    """Describe a component and its options."""
    offer = registry_with(files).find(kind.lower(), name)
    options = offer.load()
    typer.secho(printable(f"{offer.kind}: {offer.qualified_name}"), bold=True)
    print(printable(f"{offer.component.summary}. From {offer.origin}.\n\n{summary_of(options)}\n"))
    for option in describe_options(options):
        typer.secho(f"  {option.key}", bold=True, nl=False)
        print(printable(f": {option.type}{option.default and ' = '}{option.default}\n      {option.description}"))
    if not options.model_fields:
        print("It has no options.")


@plugins.command()
def new(kind: Kind, name: Annotated[str, typer.Argument(metavar="NAME", help="The component's name.")]) -> None:
    """Write ./NAME, an installable package with a working component and its tests."""
    write_package(kind.lower(), name, Path())
    print(f"Wrote ./{name}. To try it:\n\n  pip install -e ./{name}\n  turnout plugins verify {kind} {name}")
    print(textwrap.indent(usage(kind.lower(), name), "  "))


@plugins.command()
def verify(
    kind: Kind,
    name: Name,
    options: Annotated[list[str] | None, typer.Argument(metavar="[OPTION=VALUE]...", show_default=False)] = None,
    files: Files = None,
    live: Annotated[bool, typer.Option("--live", help="Let a logger record a few made-up steps, for real.")] = False,
) -> None:
    """Test a component against its kind's contract. Exits with 1 if it fails."""
    registry, failed = registry_with(files), False
    component = load_component(kind.lower(), name, *(options or ()), registry=registry)
    for finding in check_component(component, registry, live=live):
        failed |= finding.problem is not None
        word, color = (
            ("FAIL", "red") if finding.problem else ("skip", "yellow") if finding.obstacle else ("ok", "green")
        )
        typer.secho(f"{word:<4}", fg=color, nl=False)
        print(printable(f" {finding}"))
    if failed:
        raise typer.Exit(1)
