"""Running a kind's checks on a component. A check is a function whose docstring says what it shows."""

import pkgutil
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from turnout.base.errors import UserError
from turnout.contracts.options import Options
from turnout.recipe.document import Node, Origin, read_override
from turnout.recipe.merging import as_component
from turnout.recipe.recipe import choose
from turnout.registry.discovery import Registry
from turnout.registry.hooks import CONTRACTS
from turnout.testing import (
    adapters,
    architectures,
    blocks,
    callbacks,
    kernels,
    loggers,
    losses,
    meshes,
    mixins,
    optimizers,
    partitioners,
    sources,
    values,
)
from turnout.testing.fixtures import NotChecked, Violation
from turnout.testing.lab import Lab

_CHECKS: dict[str, Sequence[Callable[[Any, Lab], None]]] = {
    "precision": values.PRECISION_CHECKS,
    "mixin": mixins.CHECKS,
    "block": blocks.CHECKS,
    "adapter": adapters.CHECKS,
    "kernels": kernels.CHECKS,
    "mesh": meshes.CHECKS,
    "partitioner": partitioners.CHECKS,
    "loss": losses.CHECKS,
    "optimizer": optimizers.CHECKS,
    "schedule": values.SCHEDULE_CHECKS,
    "source": sources.CHECKS,
    "logger": loggers.CHECKS,
    "callback": callbacks.CHECKS,
    "architecture": architectures.CHECKS,
}


@dataclass(frozen=True)
class Finding:
    """The result of one check."""

    claim: str
    problem: str | None
    """None unless the claim is false."""
    obstacle: str | None = None
    """Why the claim was not checked, if it was not."""

    def __str__(self) -> str:
        remark = self.problem or (self.obstacle and f"Not checked: {self.obstacle}")
        return f"{self.claim}\n     {remark}" if remark else self.claim


def load_component(kind: str, name: str, *options: str, registry: Registry | None = None) -> Options:
    """A component by its name, with `option=value` settings."""
    origin = Origin(name, Path.cwd())
    entries = {key: node for option in options for key, node in as_component(read_override(option)).items()}
    node = Node(entries | {"name": Node(name, origin)}, origin)
    loaded: Options = choose(kind, node, registry or Registry.installed()).options
    return loaded


def check_component(component: Options, registry: Registry | None = None, *, live: bool = False) -> Iterator[Finding]:
    """Run every check of the component's kind. `live` allows those that act outside this process."""
    with closing(Lab(registry or Registry.installed(), live)) as lab:
        yield from findings(component, lab)


def assert_conforms(component: Options, registry: Registry | None = None, *, live: bool = False) -> None:
    """Raise an `AssertionError` that explains each way in which a component breaks its contract."""
    if failures := [str(finding) for finding in check_component(component, registry, live=live) if finding.problem]:
        raise Violation("\n".join([f"{type(component).__name__} fails these checks:", *failures]))


def findings(component: Options, lab: Lab) -> Iterator[Finding]:
    """`check_component` in a lab that several components can share."""
    kinds = [kind for kind, contract in CONTRACTS.items() if isinstance(component, pkgutil.resolve_name(contract))]
    if not kinds:
        raise UserError(f"{type(component).__name__} derives from none of the contracts in turnout.api.")
    for check in (*values.OPTION_CHECKS, *_CHECKS[kinds[0]]):
        problem = obstacle = None
        try:
            check(component, lab)
        except NotChecked as error:
            obstacle = str(error)
        except (Violation, UserError) as error:
            problem = str(error)
        except Exception as error:
            problem = f"It raised {type(error).__name__}: {error}{_place(error, component)}"
        yield Finding(str(check.__doc__), problem, obstacle)


def _place(error: Exception, component: Options) -> str:
    """The last line of the component's own package that an error passed through."""
    package = type(component).__module__.partition(".")[0]
    places = [
        f" (at {frame.f_code.co_filename}:{line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] == package
    ]
    return places[-1] if places else ""
