"""Turn a node into typed options, or into an error that gives the file, the line, the key and a suggestion."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from turnout.base.errors import UserError, suggestion
from turnout.recipe.document import Node

KeyPath = tuple[str | int, ...]


def validate[Model: BaseModel](model: type[Model], node: Node, prefix: str = "", known: Sequence[str] = ()) -> Model:
    """`node` as a `model`. `prefix` is its key path, and `known` lists keys that exist elsewhere, for hints."""
    try:
        return model.model_validate(node.plain())
    except ValidationError as error:
        problems = error.errors(include_url=False)
    # A name such as `2024` reads as a number. Where only text will do, it is text.
    mended = node
    for problem in problems:
        if problem["type"] in ("string_type", "path_type") and isinstance(problem["input"], int | float):
            mended = _as_text(mended, _locate(node, problem)[0])
    if mended != node:
        return validate(model, mended, prefix, known)
    raise UserError("\n".join(_report(model, node, problems, prefix, known)))


def key_paths(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    """The dotted path of each of a model's keys, and of their keys in turn."""
    for name, field in model.model_fields.items():
        yield prefix + name
        for inner in _models_in(field.annotation):
            yield from key_paths(inner, f"{prefix}{name}.")


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)


def _locate(node: Node, problem: ErrorDetails) -> tuple[KeyPath, Node]:
    """Follow an error's location as far as the tree goes, past the labels of a union's branches."""
    path: KeyPath = ()
    for step in problem["loc"]:
        children: Mapping[Any, Node] = (
            dict(enumerate(node.content)) if isinstance(node.content, list)
            else node.content if isinstance(node.content, dict) else {}
        )  # fmt: skip
        if step in children:
            path, node = (*path, step), children[step]
    return ((*path, problem["loc"][-1]) if problem["type"] == "missing" else path), node


def _as_text(node: Node, path: KeyPath) -> Node:
    if not path or isinstance(node.content, str):
        return replace(node, literal=True)
    content: Any = node.content.copy()
    content[path[0]] = _as_text(content[path[0]], path[1:])
    return replace(node, content=content)


def _report(
    model: type[BaseModel], root: Node, problems: list[ErrorDetails], prefix: str, known: Sequence[str]
) -> Iterator[str]:
    """One line for each faulty key. A union reports each of its branches, and these are joined."""
    groups: dict[KeyPath, tuple[Node, list[ErrorDetails]]] = {}
    for problem in problems:
        path, node = _locate(root, problem)
        groups.setdefault(path, (node, []))[1].append(problem)
    for path, (node, found) in groups.items():
        if any(other != path and other[: len(path)] == path for other in groups):
            continue
        dotted = ".".join(map(str, [prefix, *path] if prefix else path))
        if found[0]["type"] == "extra_forbidden":
            keys = [*key_paths(model, f"{prefix}." if prefix else ""), *known]
            message = f"unknown key. {_nearest_key(dotted, str(path[-1]), keys)}"
        else:
            message = _explain(node, found)
        yield str(node.error(dotted, message))


def _nearest_key(dotted: str, key: str, keys: Sequence[str]) -> str:
    parent = ".".join(part for part in dotted.removesuffix(key).split(".") if part and not part.isdigit())
    if "." in key and dotted in keys:
        return "Dots are for overrides. In a file, indent each key under the one before."
    if elsewhere := [path for path in keys if path.rpartition(".")[2] == key]:
        return f"Did you mean {' or '.join(map(repr, elsewhere))}?"
    return suggestion(key, [path.rpartition(".")[2] for path in keys if path.rpartition(".")[0] == parent])


def _explain(node: Node, problems: list[ErrorDetails]) -> str:
    if problems[0]["type"] == "missing":
        return "this key is required."
    if own := [problem for problem in problems if problem["type"] in ("value_error", "assertion_error")]:
        return own[0]["msg"].split(", ", 1)[-1].rstrip(".") + "."
    wanted = dict.fromkeys(
        "a mapping" if problem["type"] == "model_type" else problem["msg"].split(", unable")[0].split(", got")[0]
        for problem in problems
    )
    expected = " or ".join(text.removeprefix("Input should be ") for text in wanted)
    shown = repr(node.content[:60]) if isinstance(node.content, str) else "what is written there"
    return f"expected {expected}, not {shown}."
