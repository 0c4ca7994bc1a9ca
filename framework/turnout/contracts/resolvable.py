"""What the kinds that may run on kernels have in common."""

from typing import Self

from turnout.base.hardware import Device
from turnout.contracts.options import Options
from turnout.contracts.precision import Precision


class Resolvable(Options):
    """Options of which some depend on the hardware."""

    def resolve(self, device: Device, precision: Precision) -> Self:
        """These options with each `auto` decided. The other methods are called on the result."""
        return self

    def kernels_in_use(self) -> dict[str, str]:
        """What runs each fused operation, and why where that is not obvious, for the run's header and record."""
        return {}
