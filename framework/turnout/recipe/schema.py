"""A JSON Schema of recipe files."""

import warnings
from typing import Any

from pydantic.json_schema import models_json_schema

from turnout.base.errors import UserError
from turnout.recipe.recipe import RECORD, SINGLE_KINDS
from turnout.recipe.settings import Settings
from turnout.registry.discovery import Offer, Registry

_EXPONENT = {"type": "string", "pattern": r"^[-+]?[0-9.]+[eE][-+]?[0-9]+$"}
"""YAML 1.1 readers take `3e-4` for a string."""


def recipe_schema(registry: Registry) -> dict[str, Any]:
    """Any key may come from a recipe that this one extends, so none is required."""
    options = {}
    for offer in registry.offers:
        try:
            options[offer] = offer.load()
        except UserError as error:
            warnings.warn(f"Left out of the schema: {error}", stacklevel=2)
    references, shared = models_json_schema([(model, "validation") for model in (Settings, *options.values())])

    def definition(model: Any) -> dict[str, Any]:
        found: dict[str, Any] = shared["$defs"][references[model, "validation"]["$ref"].rpartition("/")[2]]
        return {key: value for key, value in found.items() if key != "required"}

    def component(kind: str, *other_names: str) -> dict[str, Any]:
        offers = [offer for offer in options if offer.kind == kind]
        forms: list[dict[str, Any]] = [{"enum": [*other_names, *(name for offer in offers for name in _names(offer))]}]
        for offer in offers:
            form = definition(options[offer])
            name = {"enum": [*other_names, *_names(offer)], "description": offer.component.summary}
            forms.append(form | {"properties": {"name": name, **form.get("properties", {})}})
        return {"anyOf": forms}

    def one_or_many(item: dict[str, Any]) -> dict[str, Any]:
        return {"anyOf": [item, {"type": "array", "items": item}, {"type": "null"}]}

    root: dict[str, Any] = definition(Settings) | {
        "title": "Turnout recipe",
        "description": "A recipe for turnout train.",
    }
    root["properties"] = {
        "extends": {"type": "string", "description": "A built-in recipe's name, or a path relative to this file."},
        "plugins": one_or_many({"type": "string"}) | {"description": "Unpackaged plugins. Naming one runs its code."},
        **root["properties"],
        **{kind: component(kind) for kind in SINGLE_KINDS},
        "adapter": {"anyOf": [component("adapter"), {"type": "null"}]},
        "mixin": component("mixin", "auto"),
        "logger": one_or_many(component("logger")),
        "callbacks": one_or_many(component("callback")),
        RECORD: {"type": "object", "description": "What a launch found, in a run's recipe.yaml. It sets nothing."},
    }
    schema: dict[str, Any] = _admit_exponents(
        {"$schema": "https://json-schema.org/draft/2020-12/schema", **root, **shared}
    )
    return schema


def _names(offer: Offer) -> list[str]:
    return [offer.component.name, *offer.component.aliases, offer.qualified_name]


def _admit_exponents(node: Any) -> Any:
    if isinstance(node, list):
        return [_admit_exponents(item) for item in node]
    if not isinstance(node, dict):
        return node
    if node.get("type") == "number":
        return node | _EXPONENT | {"type": ["number", "string"]}
    return {key: _admit_exponents(value) for key, value in node.items()}
