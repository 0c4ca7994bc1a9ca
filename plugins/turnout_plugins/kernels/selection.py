"""Choosing, for each fused operation, between a device's kernel and the plain PyTorch reference."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Literal, Self

from pydantic import PrivateAttr

from turnout.api import Device, Precision, Resolvable, UserError


class Unavailable(Exception):
    """A device's kernels cannot be built or loaded, or do not serve a dtype. The message says why."""


@dataclass(frozen=True)
class Offer:
    """What a device package's `load(device, precision)` returns, once it has registered its kernels."""

    label: str
    """The kernels' variant, for the run's header."""
    operations: frozenset[str]
    """Those that have kernels."""
    preferred: frozenset[str]
    """Those that `auto` takes, because they have been seen to beat the reference."""


class WithKernels(Resolvable):
    """The `kernels` option of a component that has fused operations."""

    kernels: Literal["auto", "native", "reference"] = "auto"
    """`native` fails if the device's kernels cannot be had, `reference` is plain PyTorch, `auto` takes the faster."""

    _native: frozenset[str] = PrivateAttr(frozenset())
    _in_use: dict[str, str] = PrivateAttr({})

    def kernels_in_use(self) -> dict[str, str]:
        return super().kernels_in_use() | self._in_use

    def select(self, kind: str, operations: Sequence[str], device: Device, precision: Precision) -> Self:
        """These options with each operation decided, building the kernels if need be.

        `kernels` stays `auto` only where that took some of the device's kernels and left others.
        """
        offer, fallback = Offer("", frozenset(), frozenset()), "reference"
        try:
            if self.kernels != "reference":
                offer = import_module(f"{__package__}.{device.type}").load(device, precision)
        except Unavailable as reason:
            if self.kernels == "native":
                remedy = f"Mend that, or set {kind}.kernels=auto to run without them."
                raise UserError(f"{kind}.kernels: the native kernels cannot be had: {reason}. {remedy}") from None
            fallback = f"reference ({reason})"
        offered = offer.operations.intersection(operations)
        native = offered if self.kernels == "native" else offered & offer.preferred
        choice = "reference" if not native else "native" if native == offered else "auto"
        resolved = self.model_copy(update={"kernels": choice})
        resolved._native = native
        resolved._in_use = {name: f"native ({offer.label})" if name in native else fallback for name in operations}
        return resolved
