"""YAML read into a tree whose every value remembers where it was written."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from turnout.base.errors import UserError
from turnout.base.redaction import redact
from turnout.contracts.options import Text

MAX_BYTES = 256 * 1024
MAX_VALUES = 20_000
"""After aliases are expanded."""
MAX_DEPTH = 32

_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_CONSTANTS = {"true": True, "false": False, "null": None, "~": None, "": None}
_MERGE = "tag:yaml.org,2002:merge"
_NO_BREAK_SPACE = " It has a no-break space (\\xa0), as pasted text may. Type a plain one, or quote the value."


@dataclass(frozen=True)
class Origin:
    """Where a value was written: `file:line`, or the override."""

    label: str
    folder: Path


@dataclass(frozen=True)
class Node:
    """A mapping, a list, or a scalar as it was typed."""

    content: dict[str, Node] | list[Node] | str
    origin: Origin
    literal: bool = False
    """A scalar that is text whatever it looks like, because it was quoted."""
    written_for: str | None = None
    """For an inherited option of a component that has since been replaced, that component's name."""

    def plain(self) -> Any:
        """The value as Python objects. Scalars follow YAML 1.2: `1e-4` is a number, and `no` is not a boolean."""
        if isinstance(self.content, dict):
            return {key: node.plain() for key, node in self.content.items()}
        if isinstance(self.content, list):
            return [node.plain() for node in self.content]
        if not self.literal and self.content.lower() in _CONSTANTS:
            return _CONSTANTS[self.content.lower()]
        if not self.literal and len(self.content) < 100 and _NUMBER.fullmatch(self.content):
            return float(self.content) if re.search("[.eE]", self.content) else int(self.content)
        text = Text(self.content)
        text.folder = self.origin.folder
        return text

    def error(self, path: str, message: str) -> UserError:
        return UserError(f"{self.origin.label}: {path}: {message}" if path else f"{self.origin.label}: {message}")


def read_file(path: Path) -> Node:
    """A recipe file's top-level mapping."""
    try:
        with path.open("rb") as file:
            source = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read the recipe {path}: {error.strerror}.") from error
    if len(source) > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES // 1024} KiB, the limit for a recipe. Is it the right file?")
    node = _parse(source, Origin(str(path), path.absolute().parent), numbered=True)
    if node.content == "":
        return Node({}, node.origin)
    if not isinstance(node.content, dict):
        raise node.error("", "a recipe is a mapping, with lines such as 'seed: 17'.")
    return node


def read_mapping(text: str) -> Node:
    """A whole recipe that is given in braces, in place of a file's name."""
    if len(text) > MAX_BYTES:
        raise UserError(f"The recipe is over {MAX_BYTES // 1024} KiB, the limit for one.")
    return _parse(text, Origin("the recipe", Path.cwd()), numbered=False)


def read_override(override: str) -> Node:
    """`a.b=value` as the mapping `{a: {b: value}}`."""
    origin = Origin(f"override '{redact(override)[:80]}'", Path.cwd())
    path, equals, value = override.partition("=")
    keys, value = [key.strip() for key in path.split(".")], value.strip()
    if not equals or not all(keys):
        raise UserError(f"{origin.label}: write it as dotted.key=value, such as train.steps=100.")
    if len(override) > MAX_BYTES or len(keys) > MAX_DEPTH:
        raise UserError(f"{origin.label}: longer than {MAX_BYTES // 1024} KiB or deeper than {MAX_DEPTH} keys.")
    # Anything else is one scalar, so a '#' or a ': ' in a path needs no second pair of quotes.
    node = _parse(value, origin, numbered=False) if value.startswith(("[", "{", '"', "'")) else Node(value, origin)
    for key in reversed(keys):
        node = Node({key: node}, origin)
    return node


def as_node(value: Any, origin: Origin) -> Node:
    """JSON values as a layer."""
    if isinstance(value, Mapping):
        return Node({key: as_node(item, origin) for key, item in value.items()}, origin)
    if isinstance(value, list):
        return Node([as_node(item, origin) for item in value], origin)
    return Node(value, origin, literal=True) if isinstance(value, str) else Node(json.dumps(value), origin)


def to_yaml(recipe: dict[str, Any]) -> str:
    """Text that `read_file` accepts."""
    return yaml.dump(recipe, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, '"' if "\xa0" in value else style)


def _merged_in(node: Node, path: str) -> dict[str, Node]:
    """What a merge key brings: one mapping's entries, or those of a list of mappings, of which the first wins."""
    entries: dict[str, Node] = {}
    for mapping in node.content if isinstance(node.content, list) else [node]:
        if not isinstance(mapping.content, dict):
            raise mapping.error(path, "a merge key takes a mapping, such as *name, or a list of them.")
        entries |= {key: value for key, value in mapping.content.items() if key not in entries}
    return entries


def _parse(source: bytes | str, origin: Origin, *, numbered: bool) -> Node:
    def at(mark: Any) -> Origin:
        return Origin(f"{origin.label}:{mark.line + 1}", origin.folder) if numbered and mark else origin

    def check_spaces(node: yaml.ScalarNode) -> None:
        if not node.style and "\xa0" in node.value:
            raise UserError(f"{at(node.start_mark).label}: cannot read {node.value[:60]!r}.{_NO_BREAK_SPACE}")

    def convert(node: yaml.Node, where: Origin, path: tuple[str, ...]) -> Node:
        if next(seen) > MAX_VALUES or len(path) > MAX_DEPTH:
            raise RecursionError
        if not node.tag.startswith("tag:yaml.org,2002:") or "python/" in node.tag:
            raise UserError(f"{where.label}: {'.'.join(path)}: recipes have no YAML tags such as {node.tag}.")
        if isinstance(node, yaml.ScalarNode):
            check_spaces(node)
            return Node(node.value, where, literal=bool(node.style))
        if isinstance(node, yaml.SequenceNode):
            return Node([convert(v, at(v.start_mark), (*path, str(i))) for i, v in enumerate(node.value)], where)
        entries: dict[str, Node] = {}
        for key, value in node.value:
            here = at(key.start_mark)
            if not isinstance(key, yaml.ScalarNode):
                raise UserError(f"{here.label}: a key must be a word.")
            check_spaces(key)
            if key.value in entries:
                first = entries[key.value].origin.label
                raise UserError(f"{here.label}: {'.'.join((*path, key.value))}: duplicate key, first set at {first}.")
            entries[key.value] = convert(value, here, (*path, key.value))
        if any(key.tag == _MERGE and key.value == "<<" for key, _ in node.value):
            entries = _merged_in(entries.pop("<<"), ".".join((*path, "<<"))) | entries
        return Node(entries, where)

    seen = count()
    try:
        root = yaml.compose(source, yaml.SafeLoader)
        return Node("", origin) if root is None else convert(root, at(root.start_mark), ())
    except yaml.MarkedYAMLError as error:
        problem = ", ".join(filter(None, [error.context, error.problem]))
        remedy = " Indent with spaces, not tabs." if "'\\t'" in problem else ""
        if error.problem_mark and "\xa0" in str(error.problem_mark.buffer):
            remedy += _NO_BREAK_SPACE
        raise UserError(f"{at(error.problem_mark).label}: not valid YAML: {problem}.{remedy}") from error
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise UserError(f"{origin.label}: not text ({str(error).splitlines()[0]}). Save it as UTF-8.") from error
    except RecursionError:
        raise UserError(
            f"{origin.label}: a recipe may have {MAX_VALUES:,} values, nested {MAX_DEPTH} deep, counting aliases."
        ) from None
