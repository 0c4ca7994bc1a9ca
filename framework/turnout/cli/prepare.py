"""`turnout prepare`."""

import time
from typing import Annotated, Any

import typer

import turnout
from turnout.base.terminal import printable


def _reading(help: str) -> Any:
    return typer.Option(help=help, show_default=False, rich_help_panel="How to read the input")


def prepare(
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT...",
            help="Files, folders or globs of any data that a recipe can name: text, JSON, CSV, Parquet, Arrow, "
            "MDS or token files.",
            show_default=False,
        ),
    ],
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder to write.", show_default=False)],
    tokenizer: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="bytes, a Hugging Face model's name, or a tokenizer.json. auto is bytes for text."
        ),
    ] = "auto",
    start_token: Annotated[
        bool, typer.Option(help="Begin each document with the tokenizer's start token, if it adds one.")
    ] = True,
    chat_template: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="For conversations: a Jinja file or a chat model, if the tokenizer has none."
        ),
    ] = None,
    field: Annotated[str | None, _reading("The key or column that holds the text or the token ids.")] = None,
    split: Annotated[str | None, _reading("Only the files of this split, such as train.")] = None,
    format: Annotated[str | None, _reading("text, json, csv, tsv, parquet or arrow, whatever the suffix.")] = None,
    encoding: Annotated[str | None, _reading("The encoding of text, JSON and CSV, if it is not UTF-8.")] = None,
    quoted: Annotated[bool | None, _reading("Whether quotes enclose cells in CSV and TSV.")] = None,
    dtype: Annotated[str | None, _reading("The dtype of token ids that have no header, such as uint32.")] = None,
    source: Annotated[str | None, _reading("The source plugin, if not the one that knows the files.")] = None,
) -> None:
    """Tokenize a corpus once, into a folder that data.train can name."""
    started = time.perf_counter()
    manifest = turnout.prepare(
        inputs,
        out,
        tokenizer=tokenizer,
        start_token=start_token,
        chat_template=chat_template,
        field=field,
        split=split,
        format=format,
        encoding=encoding,
        quoted=quoted,
        dtype=dtype,
        source=source,
    )
    made_by = f"tokenizer {manifest.tokenizer}" if manifest.tokenizer else "no tokenizer"
    print(
        printable(
            f"{out}: {manifest.tokens:,} tokens in {manifest.documents:,} document(s) from {manifest.files:,} file(s), "
            f"{made_by}, {time.perf_counter() - started:.1f} s"
        )
    )
    for what in manifest.left_out:
        print(f"Left out {what}.")
