"""A `torch.library` op whose outputs are allocated in one place, for every device and for tracing."""

from collections.abc import Callable
from typing import Any

import torch

Function = Callable[..., Any]

_LIBRARY = torch.library.Library("turnout", "FRAGMENT")


class Op:
    """`torch.ops.turnout.NAME`, from a schema and a function that returns its outputs, uninitialized.

    That function is also the fake implementation. Tensors must be contiguous unless the op says otherwise.
    """

    def __init__(self, schema: str, allocate: Function) -> None:
        self.name, self._allocate = schema.partition("(")[0], allocate
        _LIBRARY.define(schema)
        torch.library.register_fake(f"turnout::{self.name}", allocate, lib=_LIBRARY)
        self._dispatch = getattr(torch.ops.turnout, self.name).default

    def __call__(self, *arguments: Any) -> Any:
        return self._dispatch(*arguments)

    def kernel(self, device: str) -> Callable[[Function], Function]:
        """Register a device's kernel. It takes the op's arguments and then its outputs, which it fills."""

        def register(fill: Function) -> Function:
            def run(*arguments: Any) -> Any:
                outputs = self._allocate(*arguments)
                fill(*arguments, *(outputs if isinstance(outputs, tuple) else (outputs,)))
                return outputs

            _LIBRARY.impl(self.name, run, device.upper())
            return fill

        return register

    def composed(self, run: Function) -> Function:
        """Register an implementation for all devices, made of other ops. It returns its outputs."""
        _LIBRARY.impl(self.name, run, "CompositeExplicitAutograd")
        return run

    def differentiable(self, save: Function, backward: Function) -> None:
        """Register the op's gradient, as `setup_context` and `backward` of an autograd function."""
        torch.library.register_autograd(self._dispatch, backward, setup_context=save, lib=_LIBRARY)


def op(schema: str) -> Callable[[Function], Op]:
    """Make an op of the function that allocates its outputs."""
    return lambda allocate: Op(schema, allocate)
