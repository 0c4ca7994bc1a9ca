"""`turnout eval`"""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated, Any

import typer

import turnout
from turnout.base.environment import meeting_place
from turnout.base.terminal import printable
from turnout.cli.arguments import JsonOption, NprocOption, OverridesArgument
from turnout.cli.startup import import_torch
from turnout.launch.process import tune_process

ModelArgument = Annotated[
    str, typer.Argument(metavar="RUN", help="A run folder, one of its checkpoints, or a Hugging Face model.")
]


def eval(
    run: ModelArgument,
    overrides: OverridesArgument = None,
    tasks: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME...", help="Score on these tasks of lm-evaluation-harness, and not on data.val."),
    ] = None,
    include_path: Annotated[str | None, typer.Option(metavar="DIR", help="A folder of local task files.")] = None,
    num_fewshot: Annotated[int | None, typer.Option(min=0, help="Examples before each question of a task.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Score only so many documents of each task.")] = None,
    nproc: NprocOption = 1,
    as_json: JsonOption = False,
) -> None:
    """Compute a model's exact loss, perplexity and bits per byte on data.val, or its scores on tasks."""
    tune_process()
    import_torch()
    words, options = overrides or [], {"include_path": include_path, "num_fewshot": num_fewshot, "limit": limit}
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if tasks:
        # An option takes one word, so any further names have arrived among the overrides.
        names = [name for word in (*tasks, *words) if "=" not in word for name in word.split(",") if name]
        scores = turnout.evaluate_tasks(run, *(w for w in words if "=" in w), tasks=names, nproc=nproc, **given)
        fields, lines = asdict(scores), _score_lines(scores)
    elif given:
        raise turnout.UserError(f"--{min(given).replace('_', '-')} is for tasks. Name them with --tasks, or remove it.")
    else:
        result = turnout.evaluate(run, *words, nproc=nproc)
        named = {f"val_loss/{name}": loss for name, loss in result.sets.items()}
        fields = {key: value for key, value in asdict(result).items() if key != "sets"} | named
        lines = _loss_lines(result, named)
    if meeting_place() is not None or os.environ.get("RANK", "0") != "0":
        return
    if as_json:
        # JSON has no NaN or infinity.
        print(json.dumps(json.loads(json.dumps(fields), parse_constant=lambda _: None)))
        return
    if fields["step"] is not None:
        print(f"step           {fields['step']:,}")
    print(printable("\n".join(lines)))


def _loss_lines(result: "turnout.Evaluation", named: dict[str, float]) -> Iterator[str]:
    yield f"tokens         {result.tokens:,}, in samples of {result.seq_len:,}"
    yield from (f"{name:<14} {loss:.4f}" for name, loss in ({"val_loss": result.val_loss} | named).items())
    yield f"perplexity     {result.perplexity:,.3f}"
    if result.bits_per_byte is not None:
        yield f"bits per byte  {result.bits_per_byte:.4f}"


def _score_lines(result: "turnout.TaskEvaluation") -> Iterator[str]:
    task_width = max([14, *map(len, result.tasks)])
    metrics = {task: [name for name in scores if "_stderr" not in name] for task, scores in result.tasks.items()}
    metric_width = max((len(name) for names in metrics.values() for name in names), default=0)
    for task, scores in result.tasks.items():
        for name in metrics[task]:
            metric, comma, filter_name = name.partition(",")
            error = scores.get(f"{metric}_stderr{comma}{filter_name}")
            spread = "" if error is None else f" +/- {error:.4f}"
            yield f"{task:<{task_width}} {name:<{metric_width}}  {scores[name]:.4f}{spread}"
