"""From the names in a component's options to the kernels that it runs on."""

from functools import partial

from turnout.base.errors import UserError
from turnout.base.hardware import Device
from turnout.contracts.precision import Precision
from turnout.contracts.resolvable import Resolvable
from turnout.model.kernels import Unavailable
from turnout.model.selection import Selection, WithKernels
from turnout.registry.discovery import Offer, Registry

_AUTO = ("turnout/native", "turnout/reference")
"""Qualified, so that no installed package can change a default."""


def candidates(name: str, registry: Registry) -> list[Offer]:
    """What a name stands for. The first that is available is taken."""
    return [registry.find("kernels", each) for each in (_AUTO if name.lower() == "auto" else [name])]


def resolve[Component: Resolvable](
    kind: str, component: Component, device: Device, precision: Precision, registry: Registry | None = None
) -> Component:
    """A component with each `auto` decided for a device, and any kernels that it names built."""
    resolved = component.resolve(device, precision)
    if isinstance(resolved, WithKernels):
        select = partial(_select, kind, resolved, device, registry or Registry.installed())
        return resolved.with_kernels(select, precision)
    return resolved


def _select(
    kind: str, component: WithKernels, device: Device, registry: Registry, key: str, precision: Precision
) -> Selection:
    name, reason = getattr(component, key), ""
    for offer in candidates(name, registry):
        try:
            kernels = offer.load()().resolve(device, precision)
        except Unavailable as error:
            reason = str(error)
        else:
            return Selection(
                offer.component.name if name.lower() == "auto" else name, kernels, reason or kernels.variant
            )
    raise UserError(f"{kind}.{key}: '{name}' is not available: {reason}. Mend that, or set {kind}.{key}=auto.")
