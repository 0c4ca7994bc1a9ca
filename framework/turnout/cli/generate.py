"""`turnout generate`"""

import io
import sys
from itertools import chain
from typing import Annotated

import typer

import turnout
from turnout.base.terminal import printable
from turnout.cli.arguments import OverridesArgument
from turnout.cli.eval import ModelArgument
from turnout.launch.process import tune_process
from turnout.model.generation.sampling import MAX_TOKENS


def generate(
    run: ModelArgument,
    overrides: OverridesArgument = None,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="The text to continue.", show_default=False)] = "",
    max_tokens: Annotated[int, typer.Option(min=0, help="Stop after this many new tokens.")] = MAX_TOKENS,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 1.0,
    top_k: Annotated[int | None, typer.Option(min=1, help="Choose among this many likeliest tokens.")] = None,
    top_p: Annotated[float, typer.Option(help="Choose among the fewest that have this much probability.")] = 1.0,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes the sample repeatable.")] = None,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Go on past the model's end tokens.")] = False,
) -> None:
    """Print a prompt, and a model's continuation of it as it is sampled."""
    tune_process()
    pieces = turnout.load_model(run, *(overrides or ())).stream(
        prompt,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        ignore_eos=ignore_eos,
    )
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    for piece in chain([prompt], pieces, ["\n"]):
        print(printable(piece), end="", flush=True)
