"""Options described from their own code: for `plugins show`, the reference pages and the JSON Schema."""

import inspect
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel


@dataclass(frozen=True)
class OptionDescription:
    key: str
    type: str
    default: str
    description: str


def summary_of(options: type[BaseModel]) -> str:
    return inspect.cleandoc(options.__doc__ or "")


def describe_options(options: type[BaseModel]) -> Iterator[OptionDescription]:
    schema = options.model_json_schema()
    for key, field in schema["properties"].items():
        default = _as_yaml(field["default"]) if "default" in field else ""
        description = " ".join(field.get("description", "").split())
        yield OptionDescription(key, " or ".join(dict.fromkeys(_types(field))), default, description)


def _types(field: dict[str, Any]) -> Iterator[str]:
    if "anyOf" in field:
        for alternative in field["anyOf"]:
            yield from _types(alternative)
    elif "enum" in field or "const" in field:
        yield from map(_as_yaml, field.get("enum") or [field["const"]])
    else:
        kind = field.get("format") or field.get("type", "object")
        yield {"object": "mapping", "array": "list"}.get(kind, kind)


def _as_yaml(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
