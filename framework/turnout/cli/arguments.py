"""Arguments that several commands take."""

from typing import Annotated

import typer

RecipeArgument = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A YAML file, or a built-in recipe's name.", show_default=False)
]
OverridesArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, such as train.steps=100.", show_default=False),
]
NprocOption = Annotated[int, typer.Option(min=1, help="Ranks on each node.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
