"""A loaded recipe: validated settings, and a component with its options for each kind."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from turnout.base.errors import UserError
from turnout.base.storage import local_path
from turnout.contracts.callback import Callback
from turnout.contracts.logger import LoggerBuilder
from turnout.contracts.loss import LossBuilder
from turnout.contracts.mixin import MixinBuilder
from turnout.contracts.optimizer import OptimizerBuilder
from turnout.contracts.options import Options
from turnout.contracts.partitioner import PartitionerBuilder
from turnout.contracts.precision import PrecisionPolicy
from turnout.contracts.schedule import Schedule
from turnout.model.adapter import AdapterBuilder
from turnout.model.block import BlockBuilder
from turnout.model.mesh import MeshBuilder
from turnout.model.selection import WithKernels
from turnout.recipe.document import Node, Origin
from turnout.recipe.merging import BASE, as_component, as_list, built_in_recipes, find_start, merged
from turnout.recipe.settings import Settings
from turnout.recipe.validation import key_paths, validate
from turnout.registry.discovery import Offer, Registry, split_reference
from turnout.registry.kernels import candidates

Chosen = TypeVar("Chosen", bound=Options, covariant=True)

SINGLE_KINDS = ("precision", "block", "mesh", "partitioner", "loss", "optimizer", "schedule")
"""The kinds of which a recipe names exactly one. Others may be `auto`, absent or a list, and data names sources."""
MORE_PLUGINS = "plugins+"
"""The key whose plugins are added to those of `plugins`, and do not replace them."""
RECORD = "resolved"
"""The key under which a run's `recipe.yaml` records what was found. It sets nothing."""


@dataclass(frozen=True)
class Choice[Chosen: Options]:
    """A component, with the options that the recipe gives it."""

    offer: Offer
    options: Chosen

    @property
    def name(self) -> str:
        return self.offer.component.name

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.offer.qualified_name, **self.options.model_dump(mode="json")}


@dataclass(frozen=True)
class Recipe:
    """Everything that a launch was asked for."""

    settings: Settings
    precision: Choice[PrecisionPolicy]
    block: Choice[BlockBuilder]
    adapter: Choice[AdapterBuilder] | None
    mesh: Choice[MeshBuilder]
    partitioner: Choice[PartitionerBuilder]
    loss: Choice[LossBuilder]
    optimizer: Choice[OptimizerBuilder]
    schedule: Choice[Schedule]
    loggers: tuple[Choice[LoggerBuilder], ...]
    callbacks: tuple[Choice[Callback], ...]
    plugins: tuple[str, ...]
    registry: Registry
    tree: Node
    """The merged layers, which know where each key was written."""

    def mixin(self, auto: str) -> Choice[MixinBuilder]:
        """The mixin, given the name that `auto` stands for."""
        entries = as_component(self._find("mixin"))
        if str(entries["name"].content).lower() == "auto":
            entries["name"] = replace(entries["name"], content=auto)
        return choose("mixin", replace(self._find("mixin"), content=entries), self.registry)

    def to_dict(self) -> dict[str, Any]:
        """Every setting and option, as JSON values, with `auto` left as it is."""
        return {
            "plugins": list(self.plugins),
            **self.settings.model_dump(mode="json"),
            **{kind: getattr(self, kind).to_dict() for kind in SINGLE_KINDS},
            "adapter": self.adapter.to_dict() if self.adapter else None,
            "mixin": {key: node.plain() for key, node in as_component(self._find("mixin")).items()},
            "logger": [logger.to_dict() for logger in self.loggers],
            "callbacks": [callback.to_dict() for callback in self.callbacks],
        }

    def written(self) -> dict[str, Any]:
        """`to_dict`, with only the keys that some layer sets."""

        def chosen(value: Any, node: Node) -> Any:
            entries = as_component(node)
            if not isinstance(value, dict):
                return value
            return {key: chosen(value[key], entry) for key, entry in entries.items() if key in value}

        return dict(chosen(self.to_dict(), self.tree))

    def also_training(self, patterns: Sequence[str]) -> Recipe:
        """With these in place of an `adapter.also_train` that is `auto`."""
        if self.adapter is None or self.adapter.options.also_train != "auto":
            return self
        options = self.adapter.options.model_copy(update={"also_train": tuple(patterns)})
        return replace(self, adapter=replace(self.adapter, options=options))

    def names(self, kind: str) -> bool:
        """Whether a component was chosen by name, and not left to the base recipe."""
        file = self._find(f"{kind}.name").origin.label.rpartition(":")[0]
        return Path(file).resolve() != built_in_recipes()[BASE].resolve()

    def error(self, path: str, message: str) -> UserError:
        """An error about a dotted key, which says where the key, or else its section, was written."""
        return self._find(path).error(path, message)

    def _find(self, path: str) -> Node:
        node = self.tree
        for key in path.split("."):
            if isinstance(node.content, dict) and key in node.content:
                node = node.content[key]
        return node


def load_recipe(
    reference: str | Path,
    overrides: Sequence[str] = (),
    between: Sequence[Node] = (),
    inherited: Callable[[Path, Path], Node | None] | None = None,
) -> Recipe:
    """Read a recipe file or a built-in recipe, apply `dotted.key=value` overrides, and validate it all.

    The layers `between`, such as what a checkpoint recorded, lie above the file and below the overrides.
    `inherited` gives the layer below the files of a branch, from its `branch_from` and its `run_dir`.
    """
    path = find_start(reference)
    origin, name = (
        (Origin(str(reference), Path.cwd()), path.stem) if isinstance(path, Path) else (path.origin, "recipe")
    )
    tree = replace(merged(path, overrides, between), origin=origin)
    entries = {"run_dir": Node(f"runs/{name}", origin), **as_component(tree)}
    if inherited and "branch_from" in entries:
        places = validate(Settings, Node({key: entries[key] for key in ("branch_from", "run_dir")}, origin))
        if places.branch_from and (layer := inherited(places.branch_from, places.run_dir)):
            tree = replace(merged(path, overrides, between, [layer]), origin=origin)
            entries = {"run_dir": entries["run_dir"], **as_component(tree)}
    more = as_list(entries.pop(MORE_PLUGINS)) if MORE_PLUGINS in entries else []
    plugins, registry = _load_plugins([*as_list(entries.pop("plugins")), *more])
    choices: dict[str, Any] = {kind: choose(kind, entries.pop(kind), registry) for kind in SINGLE_KINDS}
    section = entries.pop("adapter")
    adapter = None if section.plain() is None else choose("adapter", section, registry)
    if adapter and (lr := (optimizer := choices["optimizer"]).options.adapter_lr) is not None:
        choices["optimizer"] = replace(optimizer, options=optimizer.options.model_copy(update={"lr": lr}))
    loggers = tuple(choose("logger", node, registry) for node in as_list(entries.pop("logger")))
    callbacks = tuple(choose("callback", node, registry) for node in as_list(entries.pop("callbacks")))
    known = [*SINGLE_KINDS, "adapter", "mixin", "logger", "callbacks", "plugins", "extends"]
    known += [key for kind, choice in choices.items() for key in key_paths(type(choice.options), f"{kind}.")]
    sections = {key: node for key, node in entries.items() if key not in ("mixin", RECORD)}
    settings = validate(Settings, replace(tree, content=sections), known=known)
    choices |= {"adapter": adapter, "loggers": loggers, "callbacks": callbacks}
    return Recipe(settings, **choices, plugins=plugins, registry=registry, tree=tree)


def choose(kind: str, node: Node, registry: Registry) -> Choice[Any]:
    """The component that a node names, with its options validated."""
    entries = as_component(node)
    name = entries.pop("name", None)
    if name is None or not isinstance(name.content, str):
        raise node.error(kind, "write a component's name, or {name: ..., option: ...}.")
    try:
        offer = registry.find(kind, name.content)
        model = offer.load()
    except UserError as error:
        raise name.error(kind, str(error)) from error
    options = {
        key: option
        for key, option in entries.items()
        if key in model.model_fields or option.written_for is None or offer.answers_to(option.written_for)
    }
    if options and not model.model_fields:
        key, option = next(iter(options.items()))
        raise option.error(f"{kind}.{key}", f"unknown key. The {kind} '{offer.component.name}' has no options.")
    validated = validate(model, replace(node, content=options), kind, list(key_paths(Settings)))
    for key in validated.kernel_options if isinstance(validated, WithKernels) else ():
        try:
            candidates(getattr(validated, key), registry)
        except UserError as error:
            raise options.get(key, node).error(f"{kind}.{key}", str(error)) from error
    return Choice(offer, validated)


def _load_plugins(items: Sequence[Node]) -> tuple[tuple[str, ...], Registry]:
    references: list[str] = []
    registry = Registry.installed()
    for item in items:
        value = item.plain()
        if not isinstance(value, str):
            raise item.error("plugins", "list Python files or module names.")
        try:
            source, name = split_reference(value)
            if source.endswith(".py"):
                source = str((item.origin.folder / local_path(source)).resolve())
            reference = f"{source}:{name}" if name else str(source)
            if reference not in references:
                registry = registry.with_module(reference)
                references.append(reference)
        except (UserError, ValueError) as error:
            raise item.error("plugins", str(error)) from error
    return tuple(references), registry
