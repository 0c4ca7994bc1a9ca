"""The `kernels` option of a component that has fused operations."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

from pydantic import PrivateAttr

from turnout.contracts.precision import Precision
from turnout.contracts.resolvable import Resolvable
from turnout.model.kernels import REFERENCE, Kernels


class Selection(NamedTuple):
    """The kernels that a name came to on some device."""

    name: str = "reference"
    kernels: Kernels = REFERENCE
    remark: str = ""
    """Their variant, or why faster ones are not available."""


Select = Callable[[str, Precision], Selection]
"""From the key of an option that names kernels to those kernels."""


class WithKernels(Resolvable):
    """Any component can derive from this, and then find the kernels that the recipe chose in `runs_on`."""

    kernels: str = "auto"
    """A `kernels` component, such as `native` or `reference`. `auto` is `native` where that is available."""

    operations: ClassVar[tuple[str, ...]] = ()
    """The methods of `Kernels` that the run's header lists for this component."""
    kernel_options: ClassVar[tuple[str, ...]] = ("kernels",)
    _selection: Selection = PrivateAttr(Selection())

    @property
    def runs_on(self) -> Kernels:
        """The kernels that the option `kernels` came to."""
        return self._selection.kernels

    def with_kernels(self, select: Select, precision: Precision) -> Self:
        """These options with their kernels at hand. The core calls this on the result of `resolve`."""
        selection = select("kernels", precision)
        chosen = self.model_copy(update={"kernels": selection.name})
        chosen._selection = selection
        return chosen

    def kernels_in_use(self) -> dict[str, str]:
        name, kernels, remark = self._selection
        label = f"{name} ({remark})" if remark else name
        own = {key for key in self.operations if kernels.overrides(key) and key not in kernels.left_out}
        return {key: label if key in own or not own else "reference" for key in self.operations}
