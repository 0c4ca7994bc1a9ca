"""A recipe as layers: the files that it extends, itself, and its overrides, merged in that order."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path

from turnout.base.errors import UserError, suggestion
from turnout.base.locations import shipped
from turnout.base.storage import local_path
from turnout.recipe.document import MAX_DEPTH, Node, read_file, read_mapping, read_override
from turnout.recipe.settings import SECTIONS
from turnout.registry.hooks import CONTRACTS

BASE = "base"
_LENGTHS = ("steps", "tokens", "epochs")
_ALTERNATIVES: dict[tuple[str, ...], tuple[str, ...]] = {
    ("data", "val"): ("val_fraction",),
    ("data", "val_fraction"): ("val",),
    ("data", "train", "path"): ("source",),
    ("data", "val", "path"): ("source",),
    ("optimizer", "lr"): ("adapter_lr",),
    **dict.fromkeys((("train", key) for key in _LENGTHS), _LENGTHS),
}
"""Keys that say one thing in several ways: a layer that sets one drops the others if they were inherited."""


def built_in_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped("recipes").glob("[!.]*.yaml"))}


def find_recipe(reference: str | Path, folder: Path = Path()) -> Path:
    """The file that a path relative to `folder`, or else a built-in recipe's name, stands for."""
    path, built_in = folder / local_path(reference), built_in_recipes()
    if path.exists() and not path.is_dir():
        return path
    if (name := str(reference).lower()) in built_in:
        return built_in[name]
    nearby = [file.name for file in folder.glob("[!.]*.y*ml")]
    raise UserError(
        f"There is no recipe file or built-in recipe '{reference}'. {suggestion(name, [*built_in, *nearby])}"
    )


def find_start(reference: str | Path) -> Path | Node:
    """The file that a command's RECIPE names, or the mapping that it spells out."""
    return (
        read_mapping(reference) if isinstance(reference, str) and reference.startswith("{") else find_recipe(reference)
    )


def merged(
    path: Path | Node, overrides: Sequence[str], between: Sequence[Node] = (), beneath: Sequence[Node] = ()
) -> Node:
    """The one mapping that the base, any layers `beneath` a recipe file, it, any `between`, and the overrides make."""
    base, *files = _ancestry(path)
    layers = [base, *beneath, *files, *between]
    if overrides:
        # They form one layer, so that an option given beside a new component's name is never dropped.
        given = reduce(lambda a, b: _merge(a, b, (), inherit=False), map(read_override, overrides))
        if "extends" in _entries(given):
            raise given.error("extends", "only a recipe file can extend another.")
        layers.append(given)
    return reduce(lambda a, b: _merge(a, b, (), inherit=True), layers)


def as_list(node: Node) -> list[Node]:
    """A list's items. One item may be written without brackets, and none as null."""
    return node.content if isinstance(node.content, list) else [] if node.plain() is None else [node]


def as_component(node: Node) -> dict[str, Node]:
    """A component's entries, whether it was written as `name` or as `{name: ..., option: ...}`."""
    return dict(node.content) if isinstance(node.content, dict) else {"name": node}


def _ancestry(start: Path | Node) -> list[Node]:
    """The file's mapping after those of the files that it extends, the base first."""
    base = built_in_recipes()[BASE].resolve()
    path, node = (start, read_file(start)) if isinstance(start, Path) else (Path("recipe"), start)
    chain, layers = [path.resolve()], []
    while True:
        # A section whose every line is commented out sets nothing.
        entries = {key: value for key, value in _entries(node).items() if value.content != "" or key not in SECTIONS}
        parent = entries.pop("extends", None)
        layers.append(replace(node, content=entries))
        if chain[-1] == base:
            return layers[::-1]
        if parent is None:
            path = base
        elif not isinstance(parent.content, str):
            raise parent.error("extends", "give one built-in recipe's name, or one path.")
        else:
            try:
                path = find_recipe(parent.content, path.parent)
            except UserError as error:
                raise parent.error("extends", str(error)) from error
            if path.resolve() in chain:
                raise parent.error("extends", f"a cycle: {' -> '.join(p.name for p in [*chain, path])}.")
            if len(chain) > MAX_DEPTH:
                raise parent.error("extends", f"a chain of more than {MAX_DEPTH} recipes.")
        chain.append(path.resolve())
        node = read_file(path)


def _entries(node: Node) -> dict[str, Node]:
    assert isinstance(node.content, dict)
    return dict(node.content)


def _merge(below: Node, above: Node, path: tuple[str, ...], *, inherit: bool) -> Node:
    if path == ("plugins",):
        return replace(above, content=[*as_list(below), *as_list(above)])
    if len(path) == 1 and path[0] in CONTRACTS and _is_component(below) and _is_component(above):
        old, new = as_component(below), as_component(above)
        if inherit and "name" in old and "name" in new:
            owner = str(old["name"].content)
            old = {key: replace(node, written_for=node.written_for or owner) for key, node in old.items()}
        below, above = replace(below, content=old), replace(above, content=new)
    if not (isinstance(below.content, dict) and isinstance(above.content, dict)):
        return above
    entries = _entries(below)
    for key in above.content if inherit else ():
        for other in _ALTERNATIVES.get((*path, key), ()):
            entries.pop(other, None)
    for key, node in above.content.items():
        entries[key] = _merge(entries[key], node, (*path, key), inherit=inherit) if key in entries else node
    return replace(above, content=entries)


def _is_component(node: Node) -> bool:
    return not isinstance(node.content, list) and node.plain() is not None
