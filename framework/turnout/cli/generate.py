"""`turnout generate`"""

import io
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

import turnout
from turnout.base.errors import UserError
from turnout.base.storage import local_path, reading
from turnout.base.terminal import printable
from turnout.cli.arguments import OverridesArgument
from turnout.cli.eval import ModelArgument
from turnout.cli.startup import import_torch
from turnout.launch.process import tune_process
from turnout.model.generation.sampling import MAX_ANSWER_TOKENS, MAX_TOKENS

_Messages = list[dict[str, str]]


def generate(
    run: ModelArgument,
    overrides: OverridesArgument = None,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="The text to continue.", show_default=False)] = "",
    prompts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Take a prompt from each line, and print JSON Lines.")
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Answer through the chat template. With no prompt, hold a conversation.")
    ] = False,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message, for --chat.")] = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(min=0, help=f"The most new tokens: {MAX_TOKENS} by default, and {MAX_ANSWER_TOKENS} with --chat."),
    ] = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 1.0,
    top_k: Annotated[int | None, typer.Option(min=1, help="Choose among this many likeliest tokens.")] = None,
    top_p: Annotated[float, typer.Option(help="Choose among the fewest that have this much probability.")] = 1.0,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes the sample repeatable.")] = None,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Go on past the model's end tokens.")] = False,
) -> None:
    """Print a model's continuation of a prompt, or its answer, as it is sampled."""
    if system is not None and not chat:
        raise UserError("--system belongs to a chat. Add --chat.")
    if prompt and prompts is not None:
        raise UserError("Give --prompt or --prompts, not both.")
    listed = None if prompts is None else _read_prompts(local_path(prompts))
    tune_process()
    import_torch()
    model = turnout.load_model(run, *(overrides or ()))
    options: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    options |= {"ignore_eos": ignore_eos} | ({} if max_tokens is None else {"max_tokens": max_tokens})
    opening = [] if system is None else [_message("system", system)]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")

    if listed is not None:
        asked = [[*opening, _message("user", each)] if chat else each for each in listed]
        for each, text in zip(listed, model.generate_all(asked, **options), strict=True):
            print(printable(json.dumps({"prompt": each, "completion": text}, ensure_ascii=False)))
    elif not chat:
        _show(chain([prompt], model.stream(prompt, **options)))
    elif prompt:
        _show(model.stream([*opening, _message("user", prompt)], **options))
    else:
        model.stream("Hello", chat=True, **options)  # A model with no template is refused before anything is typed.
        _converse(partial(model.stream, **options), opening)


def _converse(answer: Callable[[_Messages], Iterator[str]], messages: _Messages) -> None:
    for line in _lines_typed():
        messages.append(_message("user", line))
        messages.append(_message("assistant", _show(answer(messages))))


def _lines_typed() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        with suppress(ImportError):
            import_module("readline")  # It gives `input` its editing keys.
        print("Type a message and press Enter. Ctrl-D ends the conversation.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            if line := input("\n> " if interactive else "").strip():
                yield line


def _show(pieces: Iterable[str]) -> str:
    shown = []
    for piece in pieces:
        shown.append(piece)
        print(printable(piece), end="", flush=True)
    print(flush=True)
    return "".join(shown)


def _read_prompts(path: Path) -> list[str]:
    try:
        with reading(path):
            return [line for line in path.read_text(encoding="utf-8-sig").split("\n") if line.strip()]
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it in that encoding.") from error


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}
