"""`turnout export`"""

from typing import Annotated

import typer

import turnout
from turnout.base.storage import any_path
from turnout.base.terminal import printable
from turnout.cli.startup import import_torch


def export(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run folder, or one of its checkpoints.")],
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE]...",
            help="plugins=FILE if unpackaged; model.init_from=PATH for a moved base.",
            show_default=False,
        ),
    ] = None,
    dtype: Annotated[str, typer.Option(metavar="fp32|bf16|fp16", help="Of the stored weights.")] = "fp32",
    tokenizer: Annotated[
        str,
        typer.Option(metavar="NAME", help="In place of the run's, or if it has none: bytes, a model's name or a path."),
    ] = "auto",
    architecture: Annotated[
        str, typer.Option(metavar="NAME", help="In place of the imported one, or else the best known that fits.")
    ] = "auto",
    adapter: Annotated[bool, typer.Option("--adapter", help="Write only the adapter, for PEFT.")] = False,
) -> None:
    """Write a run as a Hugging Face model folder, with its tokenizer. An adapter is merged into the weights."""
    import_torch()
    config = turnout.export(
        run, folder, *(overrides or ()), dtype=dtype, tokenizer=tokenizer, architecture=architecture, adapter=adapter
    )
    size = sum(path.stat().st_size for path in any_path(folder).iterdir())
    what = f"LoRA of rank {config['r']}" if adapter else f"{config['architectures'][0]} in {config['dtype']}"
    print(printable(f"{folder}: {what}, {size / 1e6:,.1f} MB"))
