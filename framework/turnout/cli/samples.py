"""`turnout samples`."""

__lazy_modules__ = [
    "turnout.base.hardware",
    "turnout.contracts.partitioner",
    "turnout.contracts.tokenizer",
    "turnout.data.loader",
    "turnout.data.span",
    "turnout.training.inheritance",
    "turnout.training.branching",
]

import json
from itertools import groupby
from operator import itemgetter
from typing import Annotated, Any

import typer

from turnout.base.errors import UserError
from turnout.base.hardware import World, find_device
from turnout.base.terminal import printable
from turnout.cli.arguments import JsonOption, NprocOption, OverridesArgument, RecipeArgument
from turnout.cli.startup import import_torch
from turnout.contracts.partitioner import INITIAL_NODES
from turnout.contracts.tokenizer import Tokenizer
from turnout.data.loader import read_samples
from turnout.data.span import Arrays
from turnout.training.branching import plan_ahead
from turnout.training.inheritance import load_run_recipe


def samples(
    recipe: RecipeArgument,
    step: Annotated[int, typer.Option(min=1, max=10**10, help="The step, counted from 1.", show_default=False)],
    overrides: OverridesArgument = None,
    nodes: Annotated[int, typer.Option(min=1, help="Nodes.")] = 1,
    nproc: NprocOption = 1,
    initial_nodes: Annotated[
        int | None, typer.Option(min=1, help="Nodes at the run's first launch, if that was another number.")
    ] = None,
    text: Annotated[bool, typer.Option("--text", help="Show each sample's text or ids, and what has a loss.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show which samples each data rank reads at a step."""
    import_torch()
    # The device decides nothing about samples, so any will do.
    plan = plan_ahead(load_run_recipe(recipe, overrides or ()), World(nodes, nproc), find_device("cpu"))
    if step <= plan.before.step:
        raise UserError(f"--step: the branch begins after step {plan.before.step}. Ask its parent about this one.")
    ranks, tokenizer = plan.layout.data, plan.data.tokenizer
    # Hosts that share samples count as one node, at the first launch as now.
    state = {INITIAL_NODES: max(1, initial_nodes * ranks.nodes // nodes)} if initial_nodes else {}
    partitioner = plan.partitioner(state)
    ids = [partitioner.ids(step, rank) for rank in range(ranks.size)]
    found: dict[str, list[list[Any]]] = {"ids": [own.tolist() for own in ids]}
    if text:
        read = [read_samples(plan.data, own, partitioner.deal(step, rank)) for rank, own in enumerate(ids)]
        found["tokens"] = [[[token for token in row if token >= 0] for row in own["windows"].tolist()] for own in read]
        if tokenizer is not None:
            found["text"] = [[tokenizer.decode(row) for row in rows] for rows in found["tokens"]]
        if plan.data.packed:
            found["trained"] = [_trained(*pair) for pair in zip(found["tokens"], read, strict=True)]
            if tokenizer is not None and not as_json:
                pairs = zip(found["tokens"], found["trained"], strict=True)
                found["text"] = [[_bracketed(tokenizer, *row) for row in zip(*pair, strict=True)] for pair in pairs]
                print("The loss is on the text between ⟦ and ⟧.")
    print(json.dumps(found) if as_json else printable(_describe(found, ranks.ranks_per_node)))


def _trained(rows: list[list[int]], arrays: Arrays) -> list[list[bool]]:
    """Whether each token is a label. The first of a row never is."""
    labeled = (arrays["labeled"] != 0).tolist()
    return [[False, *flags][: len(row)] for row, flags in zip(rows, labeled, strict=True)]


def _bracketed(tokenizer: Tokenizer, tokens: list[int], trained: list[bool]) -> str:
    runs = groupby(zip(tokens, trained, strict=True), itemgetter(1))
    texts = ((tokenizer.decode(token for token, _ in run), inside) for inside, run in runs)
    return "".join(f"⟦{text}⟧" if inside else text for text, inside in texts)


def _describe(found: dict[str, list[list[Any]]], ranks_per_node: int) -> str:
    lines = []
    for rank, ids in enumerate(found["ids"]):
        lines.append(f"node {rank // ranks_per_node}, data rank {rank}: {' '.join(map(str, ids))}")
        if contents := found.get("text") or found.get("tokens"):
            lines += [f"  {sample}: {content!r}" for sample, content in zip(ids, contents[rank], strict=True)]
    return "\n".join(lines)
