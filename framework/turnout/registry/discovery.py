"""The components that installed and unpackaged plugins offer.

Each plugin is loaded and asked on its own, so a broken one fails only the recipes that need it.
"""

import importlib.util
import inspect
import linecache
import pkgutil
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from importlib.metadata import entry_points
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

import pluggy

from turnout.base.environment import main_module, meeting_place, see_callers_modules
from turnout.base.errors import UserError, suggestion
from turnout.registry.hooks import CONTRACTS, PROJECT, Component, Hooks

_HOOKS = {f"{PROJECT}_{kind}": kind for kind in CONTRACTS}
IMPORTED_FILES: dict[Path, ModuleType] = {}
"""The unpackaged plugins that this process has run."""
_SOURCES: dict[Path, bytes] = {}
_RUNNING: list[Path] = []
_ADOPTED: dict[str, "Offer"] = {}
"""The classes that this process has been handed as objects, by the reference under which runs record each."""
_MAIN = "__main__"


@dataclass(frozen=True)
class Offer:
    """A component, and who offers it."""

    kind: str
    component: Component
    plugin: str
    origin: str
    """The package and its version, or the file."""

    @property
    def qualified_name(self) -> str:
        return f"{self.plugin}/{self.component.name}"

    def answers_to(self, name: str) -> bool:
        plugin, _, short = name.lower().rpartition("/")
        names = (self.component.name, *self.component.aliases)
        return plugin in ("", self.plugin.lower()) and short in (known.lower() for known in names)

    def load(self) -> Any:
        """Import the component's options class, and check it against its kind's contract."""
        target, contract = self.component.target, pkgutil.resolve_name(CONTRACTS[self.kind])
        subject = f"The {self.kind} '{self.component.name}' from {self.origin}"
        try:
            loaded = pkgutil.resolve_name(target) if isinstance(target, str) else target
        except (Exception, SystemExit) as error:
            raise UserError(f"{subject} cannot be loaded: {_describe(error)}") from error
        if not (isinstance(loaded, type) and issubclass(loaded, contract)):
            raise UserError(f"{subject} must derive from turnout.api.{contract.__name__}.")
        if inspect.isabstract(loaded):
            raise UserError(f"{subject} must implement {', '.join(sorted(vars(loaded)['__abstractmethods__']))}.")
        return loaded


@dataclass(frozen=True)
class Failure:
    """A plugin that offers nothing, because it is broken."""

    plugin: str
    origin: str
    reason: str

    def __str__(self) -> str:
        return f"The plugin '{self.plugin}' from {self.origin} is broken: {self.reason}"


@dataclass(frozen=True)
class Registry:
    """Every offer and every failure, in an order that does not depend on the order of installation."""

    offers: tuple[Offer, ...] = ()
    failures: tuple[Failure, ...] = ()

    @staticmethod
    @cache
    def installed() -> "Registry":
        """What the `turnout` entry points of the installed packages offer."""
        points = [(point, point.dist) for point in entry_points(group=PROJECT) if point.dist is not None]
        uses = Counter(point.name for point, _ in points)
        registry = Registry()
        for point, package in sorted(points, key=lambda pair: (pair[1].name, pair[0].name)):
            name = point.name if uses[point.name] == 1 else package.name
            registry = registry._with_plugin(name, f"{package.name} {package.version}", point.load)
        return registry

    def with_module(self, reference: str) -> "Registry":
        """Add an unpackaged plugin: a Python file's path or a module's name, or with `:Class` one class of it.

        Being asked for, it must load.
        """
        if reference in _ADOPTED:
            return Registry((*self.offers, _ADOPTED[reference]), self.failures)
        source, name = split_reference(reference)
        if "<locals>" in name or (source == _MAIN and (name or meeting_place())):
            raise UserError(_out_of_reach(name))
        if source.endswith(".py") and not Path(source).is_file():
            raise UserError(f"The plugin file {source} does not exist.")
        see_callers_modules()
        load = (
            partial(import_file, Path(source).resolve()) if source.endswith(".py") else partial(import_module, source)
        )
        registry = self._with_plugin(_plugin_name(source), source, load, name)
        if registry.failures != self.failures:
            raise UserError(str(registry.failures[-1]))
        return registry

    def of_kind(self, kind: str) -> list[Offer]:
        if kind not in CONTRACTS:
            raise UserError(f"There is no kind of plugin called '{kind}'. {suggestion(kind, CONTRACTS)}")
        return [offer for offer in self.offers if offer.kind == kind]

    def find(self, kind: str, name: str) -> Offer:
        """The one component that `name` or `plugin/name` selects."""
        offers = self.of_kind(kind)
        # A class that was handed over as an object serves the runs that recorded it, for as long as the process lives.
        adopted = [offer for offer in _ADOPTED.values() if (offer.kind, offer.qualified_name) == (kind, name)]
        match [offer for offer in offers if offer.answers_to(name)] or adopted[-1:]:
            case [offer]:
                return offer
            case []:
                hint = suggestion(name.rpartition("/")[2], {offer.component.name for offer in offers})
                raise UserError("\n".join([f"There is no {kind} called '{name}'. {hint}", *map(str, self.failures)]))
            case clash:
                choices = " or ".join(f"'{offer.qualified_name}' (from {offer.origin})" for offer in clash)
                raise UserError(f"More than one plugin offers a {kind} called '{name}'. Write {choices}.")

    def _with_plugin(self, name: str, origin: str, load: Callable[[], object], only: str = "") -> "Registry":
        try:
            found = [_as_component(attrgetter(only)(load()))] if only else _collect(load())
            offers = [Offer(kind, component, name, origin) for kind, component in found]
        except (Exception, SystemExit) as error:
            return Registry(self.offers, (*self.failures, Failure(name, origin, _describe(error))))
        return Registry((*self.offers, *offers), self.failures)


def split_reference(reference: str) -> tuple[str, str]:
    """A plugin's file or module, and the class that follows a colon, if any. `__main__` becomes its script."""
    source, name = (
        match.groups() if (match := re.fullmatch(r"(.+):([\w.<>]+)(?<!\.py)", reference)) else (reference, "")
    )
    return (main_module() or source) if source == _MAIN else source, name


def kind_of(target: type) -> str | None:
    """The kind whose contract a class derives from."""
    bases = {f"{base.__module__}:{base.__qualname__}" for base in target.__mro__}
    return next((kind for kind, contract in CONTRACTS.items() if contract in bases), None)


def adopt(target: type) -> tuple[str, Offer]:
    """Offer a class that no hook yields. Returns the entry of `plugins` that stands for it, and the offer."""
    files = {module.__name__: str(path) for path, module in IMPORTED_FILES.items()}
    source, _ = split_reference(files.get(target.__module__, target.__module__))
    reference = f"{source}:{target.__qualname__}"
    _ADOPTED[reference] = Offer(*_as_component(target), _plugin_name(source), source)
    return reference, _ADOPTED[reference]


def refuse_while_importing() -> None:
    """A script that defines plugins is run again wherever they are needed, and must not start its work there."""
    if _RUNNING:
        raise UserError(
            f"{_RUNNING[-1].name} trains when it is imported, and other processes import it to find its plugins. "
            'Put the call under `if __name__ == "__main__":`.'
        )


def _as_component(target: object) -> tuple[str, Component]:
    if not isinstance(target, type) or (kind := kind_of(target)) is None:
        raise UserError(f"{target!r} derives from none of the contracts in turnout.api.")
    return kind, Component(target.__name__, (target.__doc__ or target.__name__).partition("\n")[0], target)


def _plugin_name(source: str) -> str:
    return Path(source).stem if source.endswith(".py") else source


def _out_of_reach(name: str) -> str:
    place = "inside a function" if "<locals>" in name else "in a notebook or an interactive session"
    return (
        f"{name.rpartition('.')[2] or 'A plugin'} is defined {place}, where no other process can import it. Move it "
        "to the top level of a .py file and import it from there, or use it in the process that defines it (nproc=1)."
    )


def _collect(plugin: object) -> Iterable[tuple[str, Component]]:
    """Call one plugin's hooks, and check what they yield."""
    manager = pluggy.PluginManager(PROJECT)
    manager.add_hookspecs(Hooks)
    manager.register(plugin)
    implemented = {caller.name: caller for caller in manager.get_hookcallers(plugin) or []}
    unmarked = [name for name in dir(plugin) if name in _HOOKS and name not in implemented]
    if unmarked or not implemented:
        raise UserError(f"mark {' and '.join(unmarked) or 'at least one hook'} with @turnout.hookimpl.")
    for hook, caller in implemented.items():
        if hook not in _HOOKS:
            raise UserError(f"there is no hook called '{hook}'. {suggestion(hook, _HOOKS)}")
        names = set()
        for component in (component for result in caller() for component in result):
            if not (isinstance(component, Component) and re.fullmatch(r"\w[\w.-]*", component.name)):
                raise UserError(f"{hook} must yield turnout.Component objects with one-word names.")
            if component.name.lower() in names:
                raise UserError(f"{hook} yields '{component.name}' twice.")
            names.add(component.name.lower())
            yield _HOOKS[hook], component


def import_file(path: Path) -> ModuleType:
    """Run a file, and again once it is edited. Its stem is its module name, unless a real module has that name."""
    if (main := getattr(sys.modules[_MAIN], "__file__", None)) and Path(main).resolve() == path:
        return sys.modules[_MAIN]
    source = path.read_bytes()
    if path in IMPORTED_FILES:
        if _SOURCES[path] == source:
            return IMPORTED_FILES[path]
        sys.modules.pop(IMPORTED_FILES.pop(path).__name__, None)
    linecache.checkcache(str(path))
    name = re.sub(r"\W", "_", path.stem)
    while name in sys.modules or _names_another_module(name, path):
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    _RUNNING.append(path)
    try:
        # Not through the loader, whose bytecode cache misses an edit that keeps the size within the same second.
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        _RUNNING.pop()
    IMPORTED_FILES[path], _SOURCES[path] = module, source
    return module


def _names_another_module(name: str, path: Path) -> bool:
    spec = importlib.util.find_spec(name)
    return spec is not None and spec.origin != str(path)


def _describe(error: BaseException) -> str:
    return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
