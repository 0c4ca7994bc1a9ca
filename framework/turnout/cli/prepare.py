"""`turnout prepare`."""

import time
from pathlib import Path
from typing import Annotated

import typer

import turnout
from turnout.base.terminal import printable


def prepare(
    inputs: Annotated[
        list[Path],
        typer.Argument(
            metavar="INPUT...",
            help="Text, JSON Lines or Parquet: files, folders or globs. Text may be .gz, .zst, .bz2 or .xz.",
            show_default=False,
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.", show_default=False)],
    tokenizer: Annotated[
        str, typer.Option(metavar="NAME", help="bytes, a Hugging Face model's name, or a tokenizer.json.")
    ] = "bytes",
    field: Annotated[str, typer.Option(help="The key or column that holds the text.")] = "text",
    encoding: Annotated[str, typer.Option(help="The encoding of text and JSON Lines files.")] = "utf-8",
) -> None:
    """Tokenize a corpus once, into a folder that data.train can name."""
    started = time.perf_counter()
    manifest = turnout.prepare(inputs, out, tokenizer=tokenizer, field=field, encoding=encoding)
    print(
        printable(
            f"{out}: {manifest.tokens:,} tokens in {manifest.documents:,} document(s) from {manifest.files:,} file(s), "
            f"tokenizer {manifest.tokenizer}, {time.perf_counter() - started:.1f} s"
        )
    )
    if manifest.empty_documents:
        print(f"Left out {manifest.empty_documents:,} empty document(s).")
