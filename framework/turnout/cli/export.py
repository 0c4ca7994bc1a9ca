"""`turnout export`"""

from typing import Annotated

import typer

import turnout
from turnout.base.storage import local_path
from turnout.base.terminal import printable


def export(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run folder, or one of its checkpoints.")],
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[plugins=FILE]", help="Unpackaged plugins that the run needs.", show_default=False),
    ] = None,
    dtype: Annotated[str, typer.Option(metavar="fp32|bf16|fp16", help="Of the stored weights.")] = "fp32",
    tokenizer: Annotated[
        str,
        typer.Option(metavar="NAME", help="In place of the run's, or if it has none: bytes, a model's name or a path."),
    ] = "auto",
    architecture: Annotated[
        str, typer.Option(metavar="NAME", help="In place of the imported one, or else the best known that fits.")
    ] = "auto",
) -> None:
    """Write a run as a Hugging Face model folder, with its tokenizer."""
    config = turnout.export(
        run, folder, *(overrides or ()), dtype=dtype, tokenizer=tokenizer, architecture=architecture
    )
    size = sum(path.stat().st_size for path in local_path(folder).iterdir())
    print(printable(f"{folder}: {config['architectures'][0]} in {config['dtype']}, {size / 1e6:,.1f} MB"))
