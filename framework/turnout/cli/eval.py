"""`turnout eval`"""

import json
import math
import os
from dataclasses import asdict
from typing import Annotated

import typer

import turnout
from turnout.base.environment import meeting_place
from turnout.cli.arguments import JsonOption, NprocOption, OverridesArgument
from turnout.launch.process import tune_process

ModelArgument = Annotated[
    str, typer.Argument(metavar="RUN", help="A run folder, one of its checkpoints, or a Hugging Face model.")
]


def eval(
    run: ModelArgument, overrides: OverridesArgument = None, nproc: NprocOption = 1, as_json: JsonOption = False
) -> None:
    """Compute a model's exact loss, perplexity and bits per byte on data.val."""
    tune_process()
    result = turnout.evaluate(run, *(overrides or ()), nproc=nproc)
    if meeting_place() is not None or os.environ.get("RANK", "0") != "0":
        return
    named = {f"val_loss/{name}": loss for name, loss in result.sets.items()}
    if as_json:
        fields = {key: value for key, value in asdict(result).items() if key != "sets"} | named
        # JSON has no NaN or infinity.
        print(json.dumps({key: x if x is None or math.isfinite(x) else None for key, x in fields.items()}))
        return
    if result.step is not None:
        print(f"step           {result.step:,}")
    print(f"tokens         {result.tokens:,}, in samples of {result.seq_len:,}")
    print(f"val_loss       {result.val_loss:.4f}")
    for name, loss in named.items():
        print(f"{name:<14} {loss:.4f}")
    print(f"perplexity     {result.perplexity:,.3f}")
    if result.bits_per_byte is not None:
        print(f"bits per byte  {result.bits_per_byte:.4f}")
