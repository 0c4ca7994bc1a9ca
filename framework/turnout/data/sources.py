"""From a recipe's `data.train` and `data.val` to the sources that read them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from turnout.base.errors import UserError
from turnout.contracts.source import Claim, DataSource, TokenStream
from turnout.contracts.tokenizer import Tokenizer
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
    path: Path | None
    weight: float | None

    def files(self) -> list[Path]:
        return [] if self.path is None else list_files(self.path)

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


def _entry(key: str, node: Node, settings: SourceSettings, registry: Registry) -> Entry:
    with blame(node, key):
        if settings.source is not None:
            kind = registry.find("source", settings.source).load()
        else:
            assert settings.path is not None
            kind = _claimant(settings.path, registry)
    options = {name: option for name, option in as_component(node).items() if name in (settings.model_extra or ())}
    if settings.path is not None:
        options["path"] = Node(str(settings.path), node.origin, literal=True)
    source = validate(kind, replace(node, content=options), key, [f"{key}.source", f"{key}.weight"])
    return Entry(key, node, source, settings.path, settings.weight)


def _claimant(path: Path, registry: Registry) -> type[DataSource]:
    files = list_files(path)
    claims: dict[Claim, dict[str, type[DataSource]]] = {}
    broken = []
    for offer in registry.of_kind("source"):
        try:
            kind = offer.load()
            claims.setdefault(kind.claim(files), {})[offer.qualified_name] = kind
        except Exception as error:  # A broken plugin fails only the recipes that need it.
            broken.append(f"The source '{offer.qualified_name}' is broken: {error}")
    surest = max(claims, default=Claim.NO)
    if surest == Claim.NO:
        raise UserError("\n".join([f"no source reads {path}. See `turnout plugins`.", *broken]))
    if len(claims[surest]) > 1:
        names = " or ".join(claims[surest])
        raise UserError(f"{path} could be read by {names}. Choose one with {{path: ..., source: ...}}.")
    return next(iter(claims[surest].values()))
