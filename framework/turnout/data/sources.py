"""From a recipe's `data.train` and `data.val` to the sources that read them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, count

from turnout.base.errors import UserError
from turnout.contracts.source import DataSource, TokenStream
from turnout.contracts.tokenizer import Tokenizer
from turnout.data.claims import claimant
from turnout.data.files import list_files
from turnout.recipe.data_settings import SourceSettings
from turnout.recipe.document import Node
from turnout.recipe.merging import as_component, as_list
from turnout.recipe.recipe import Recipe
from turnout.recipe.validation import validate
from turnout.registry.discovery import Registry


@dataclass(frozen=True, eq=False)
class Entry:
    """One item of `data.train` or `data.val`, with the source that reads it."""

    key: str
    node: Node
    source: DataSource
    settings: SourceSettings

    def open(self, tokenizer: Tokenizer | None) -> TokenStream:
        with blame(self.node, self.key):
            stream = self.source.open(tokenizer)
            if not stream.length:
                raise UserError(f"{stream.name} is empty. Give data that has some tokens.")
        return stream


@contextmanager
def blame(node: Node, key: str) -> Iterator[None]:
    """Add to a user's error where in the recipe its subject was named."""
    try:
        yield
    except UserError as error:
        raise node.error(key, str(error)) from error


def find_entries(recipe: Recipe, split: str) -> list[Entry]:
    """The sources of `train` or `val`, with their options validated."""
    listed: Sequence[SourceSettings] = getattr(recipe.settings.data, split)
    if not listed:
        return []
    nodes = as_list(as_component(as_component(recipe.tree)["data"])[split])
    return [_entry(f"data.{split}", *pair, recipe.registry) for pair in zip(nodes, listed, strict=True)]


def named_sets(validation: Sequence[Entry]) -> dict[str, list[int]]:
    """For each name, which of these have it. The tails of a mixture's sources are named after their files."""
    sets: dict[str, list[int]] = {}
    given = {entry.settings.name for entry in validation}
    for index, entry in enumerate(validation):
        name = entry.settings.name
        if name is None and entry.key == "data.train" and len(validation) > 1:
            stem = entry.settings.default_name
            names = chain([stem], (f"{stem}-{number}" for number in count(2)))
            name = next(name for name in names if name not in given and name not in sets)
        if name is not None:
            sets.setdefault(name, []).append(index)
    return sets


def _entry(key: str, node: Node, settings: SourceSettings, registry: Registry) -> Entry:
    options = {name: option for name, option in as_component(node).items() if name in (settings.model_extra or ())}
    with blame(node, key):
        if settings.source is not None:
            kind = registry.find("source", settings.source).load()
        else:
            assert settings.path is not None
            kind = claimant(settings.path, list_files(settings.path), options, registry)
    if settings.path is not None:
        options["path"] = Node(str(settings.path), node.origin, literal=True)
    source = validate(kind, replace(node, content=options), key, [f"{key}.source", f"{key}.weight", f"{key}.name"])
    return Entry(key, node, source, settings)
