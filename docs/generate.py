"""Write the reference pages from the code: `make docs`. A test fails when they are out of date."""

import ast
import inspect
import pkgutil
from itertools import pairwise
from pathlib import Path

from turnout import api
from turnout.recipe.data_settings import SourceSettings
from turnout.recipe.descriptions import describe_options, summary_of
from turnout.recipe.settings import SECTIONS, Settings
from turnout.registry.discovery import Registry
from turnout.registry.hooks import CONTRACTS, Hooks

NOTICE = "<!-- Written by docs/generate.py from the code. Change the code, then run `make docs`. -->"
RUNTIME = {
    "mixin": [api.Mixin],
    "block": [api.Context, api.Output, api.Attention, api.AttentionBackend],
    "adapter": [api.Adapter, api.Target, api.ProjectionPart, api.LowRank, api.InputDropout],
    "mesh": [api.Mesh, api.ShardedModel, api.Weight],
    "partitioner": [api.Partitioner],
    "loss": [api.Loss, api.Head],
    "optimizer": [api.Optimizer],
    "source": [api.TokenStream],
    "logger": [api.Logger],
    "callback": [api.Run, api.RunOutline, api.Tensors, api.TextModel],
    "architecture": [api.ModelConfig],
}
"""The classes that each kind's components build, or are handed."""


def table(options, prefix="", skip=()):
    rows = [
        f"| `{prefix}{row.key}` | {row.type} | {row.default and f'`{row.default}`'} | {row.description} |"
        for row in describe_options(options)
        if row.key not in skip
    ]
    return ["| Key | Type | Default | Meaning |", "| --- | --- | --- | --- |", *rows, ""] if rows else []


def recipe_keys():
    lines = ["# Recipe keys", "", NOTICE, "", "[Recipes](recipes.md) explains how these combine.", ""]
    lines += table(Settings, skip=SECTIONS)
    for name, section in SECTIONS.items():
        lines += [f"## {name}", "", summary_of(section), "", *table(section, f"{name}.")]
        if name == "data":
            lines += [
                f"An entry of `data.train` or `data.val`. {summary_of(SourceSettings)}",
                "",
                *table(SourceSettings),
            ]
    for kind in (kind for kind in CONTRACTS if kind != "architecture"):
        lines += [f"## {kind}", ""]
        for offer in Registry.installed().of_kind(kind):
            if offer.plugin == "turnout":
                options = offer.load()
                lines += [f"### {kind}: {offer.component.name}", "", summary_of(options), "", *table(options)]
    return lines


def methods(contract):
    bases = [base for base in (api.Resolvable, api.WithKernels) if issubclass(contract, base)]
    for name, member in {
        **{key: value for base in bases for key, value in vars(base).items()},
        **vars(contract),
    }.items():
        member = member.fget if (is_property := isinstance(member, property)) else member
        if inspect.isfunction(member) and (name == "__call__" or not name.startswith(("_", "model_"))):
            required = " **Required.**" if getattr(member, "__isabstractmethod__", False) else ""
            arguments = "" if is_property else f"({', '.join(list(inspect.signature(member).parameters)[1:])})"
            yield f"- `{name}{arguments}`{required} {' '.join((inspect.getdoc(member) or '').split())}".rstrip()


def attributes(contract):
    """Those that have a docstring and are no recipe key."""
    body = ast.parse(inspect.getsource(contract)).body[0].body
    for statement, following in pairwise(body):
        documented = isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr)
        if documented and statement.target.id not in getattr(contract, "model_fields", ()):
            yield f"- `{statement.target.id}` {' '.join(following.value.value.split())}"


def hooks():
    lines = ["# Hooks and contracts", "", NOTICE, ""]
    lines += ["A hook takes no arguments and yields `turnout.Component`s. Every class below is in `turnout.api`.", ""]
    for kind, target in CONTRACTS.items():
        contract = pkgutil.resolve_name(target)
        lines += [f"## turnout_{kind}", "", inspect.getdoc(getattr(Hooks, f"turnout_{kind}")), ""]
        lines += [
            f"A component's target derives from `{contract.__name__}`.",
            "",
            *attributes(contract),
            *methods(contract),
            "",
        ]
        for runtime in RUNTIME.get(kind, []):
            about = [] if runtime.__doc__ is None else [inspect.cleandoc(runtime.__doc__), ""]
            lines += [f"### {runtime.__name__}", "", *about, *attributes(runtime), *methods(runtime), ""]
    return lines


def pages():
    folder = Path(__file__).parent
    return {folder / "recipe-keys.md": "\n".join(recipe_keys()), folder / "hooks.md": "\n".join(hooks())}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
