"""Recipes and overrides that are Python objects, as the text that any process can read."""

import inspect
import json
import math
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import yaml
from pydantic import BaseModel
from pydantic_core import PydanticSerializationError

from turnout.base.errors import UserError
from turnout.recipe.document import MAX_DEPTH
from turnout.registry.discovery import Registry, adopt, kind_of

Settings = Mapping[str, Any]


def recipe_text(recipe: Settings) -> str:
    """A dict as a one-line YAML mapping."""
    return _flow(_with_plugins(recipe))


def override_texts(overrides: Settings) -> list[str]:
    """Each entry of a dict as `dotted.key=value`."""
    if not isinstance(overrides, Mapping):
        raise UserError(f"An override is 'dotted.key=value' or a dict, not {type(overrides).__name__}.")
    entries = _with_plugins(overrides).items()
    return [
        f"{key}={json.dumps(x, ensure_ascii=False) if isinstance(x, str) else _flow([x])[1:-1]}" for key, x in entries
    ]


def _with_plugins(settings: Settings) -> dict[str, Any]:
    """Plain values, whose `plugins` also lists where the classes of their component objects are defined."""
    references: list[str] = []

    def name_of(component: type) -> str:
        for offer in Registry.installed().offers:
            if offer.component.target in (component, f"{component.__module__}:{component.__qualname__}"):
                return offer.qualified_name
        reference, offer = adopt(component)
        references.append(reference)
        return offer.qualified_name

    def plain(value: Any, path: tuple[str, ...]) -> Any:
        if len(path) > MAX_DEPTH:
            raise UserError(f"{'.'.join(path[:3])}...: a recipe may be nested {MAX_DEPTH} deep.")
        if isinstance(value, Mapping):
            return {str(key): plain(item, (*path, str(key))) for key, item in value.items()}
        if isinstance(value, list | tuple | range):
            return [plain(item, (*path, str(index))) for index, item in enumerate(value)]
        if inspect.isclass(value) and kind_of(value):
            return adopt(value)[0] if path[0] == "plugins" else name_of(value)
        if isinstance(value, BaseModel):
            kind, options = kind_of(type(value)), _options(value, path)
            if kind is None:
                return options
            if kind == "kernels" and not value.model_fields_set:
                return name_of(type(value))
            return {"source" if kind == "source" else "name": name_of(type(value)), **options}
        value = value.item() if type(value).__module__ == "numpy" and not value.ndim else value
        if value is None or type(value) in (bool, int, float):
            return value
        if isinstance(value, str | PurePath):
            return "".join(str(value))  # A subclass of str becomes a plain one.
        raise UserError(
            f"{'.'.join(path)}: a recipe cannot hold a {type(value).__name__}. Give numbers, text, paths, lists, "
            "dicts, or components: the classes that derive from a contract in turnout.api, and their instances."
        )

    entries: dict[str, Any] = plain(settings, ())
    if references:
        listed = entries.get("plugins") or []
        entries["plugins"] = [*(listed if isinstance(listed, list) else [listed]), *references]
    return entries


def _options(value: BaseModel, path: tuple[str, ...]) -> dict[str, Any]:
    """All of a component's, so that it inherits none from a layer below. Of other settings, those that were set."""
    try:
        return value.model_dump(mode="json", exclude_unset=kind_of(type(value)) is None)
    except PydanticSerializationError as error:
        raise UserError(
            f"{'.'.join(path)}: {type(value).__name__} has an option that a run cannot record ({error}). "
            "Make it a number, text or a list, and build the object from that."
        ) from error


def _flow(value: Any) -> str:
    return yaml.safe_dump(value, default_flow_style=True, sort_keys=False, width=math.inf).strip()
