"""Recipes and overrides that are Python objects, as the text that any process can read."""

import inspect
import math
from collections.abc import Mapping, Sequence
from itertools import starmap
from pathlib import Path, PurePath
from typing import Any

import yaml
from pydantic import BaseModel
from pydantic_core import PydanticSerializationError

from turnout.base.errors import UserError
from turnout.recipe.document import MAX_DEPTH
from turnout.recipe.recipe import MORE_PLUGINS
from turnout.registry.discovery import Registry, adopt, kind_of

Settings = Mapping[str, Any]


def as_text(recipe: str | Path | Settings, overrides: Sequence[str | Settings]) -> tuple[str, list[str]]:
    """A recipe and its overrides as a command line has them. A last one says where any objects' classes are defined."""
    references: list[str] = []
    texts: list[str] = []
    for override in overrides:
        if not isinstance(override, str | Mapping):
            raise UserError(f"An override is 'dotted.key=value' or a dict, not {type(override).__name__}.")
        texts += [override] if isinstance(override, str) else starmap(_override, _plain(override, references).items())
    reference = _flow(_plain(recipe, references)) if isinstance(recipe, Mapping) else str(recipe)
    return reference, [*texts, _override(MORE_PLUGINS, references)] if references else texts


def _override(key: str, value: Any) -> str:
    return f"{key}={_flow([value], '"' if isinstance(value, str) else None)[1:-1]}"


def _plain(settings: Settings, references: list[str]) -> dict[str, Any]:
    """Plain values. The class of each component object that no installed plugin offers is added to `references`."""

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
    return entries


def _options(value: BaseModel, path: tuple[str, ...]) -> dict[str, Any]:
    """All of a component's, so that it inherits none from a layer below. Of a source or a section, those set."""
    try:
        return value.model_dump(mode="json", exclude_unset=kind_of(type(value)) in (None, "source"))
    except PydanticSerializationError as error:
        raise UserError(
            f"{'.'.join(path)}: {type(value).__name__} has an option that a run cannot record ({error}). "
            "Make it a number, text or a list, and build the object from that."
        ) from error


def _flow(value: Any, quotes: str | None = None) -> str:
    return yaml.safe_dump(value, default_flow_style=True, default_style=quotes, sort_keys=False, width=math.inf).strip()
