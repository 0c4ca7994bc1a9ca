"""What the checks of a component share: the plugins at hand, and ranks that are started once."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from turnout.base.hardware import find_device
from turnout.contracts.precision import Precision
from turnout.contracts.resolvable import Resolvable
from turnout.registry.discovery import IMPORTED_FILES, Registry, import_file
from turnout.registry.kernels import resolve
from turnout.testing.ranks import Ranks


@dataclass(frozen=True)
class Lab:
    registry: Registry = field(default_factory=Registry.installed)
    """Where the kernels that a component names are found."""
    live: bool = False
    """Whether checks may act outside this process, as a logger does."""
    _ranks: dict[int, Ranks] = field(default_factory=dict)

    def resolve[Part: Resolvable](self, kind: str, component: Part, precision: Precision | None = None) -> Part:
        """A component as a run on the CPU would use it."""
        return resolve(kind, component, find_device("cpu"), precision or Precision(), self.registry)

    def on_ranks(self, count: int, function: Callable[..., None], *args: Any) -> None:
        """Run `function(*args, lab)` on each of `count` ranks."""
        kernels = Registry(tuple(self.registry.of_kind("kernels")))
        job = pickle.dumps((function, (*args, Lab(kernels))))
        self._ranks.setdefault(count, Ranks(count)).run(_load_and_call, list(IMPORTED_FILES), job)

    def close(self) -> None:
        for ranks in self._ranks.values():
            ranks.close()


def _load_and_call(files: Sequence[Path], job: bytes) -> None:
    # A plugin that was loaded from a file cannot be imported by name, so the ranks load it before unpickling.
    for file in files:
        import_file(file)
    function, args = pickle.loads(job)
    function(*args)
