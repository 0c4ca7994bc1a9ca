"""A `torch.library` op whose outputs are allocated in one place, for every device and for tracing."""

from collections.abc import Callable, Collection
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
        self._dispatch: Function = getattr(torch.ops.turnout, self.name).default
        self._kernels: dict[str, Function] = {}
        self._composed: Function | None = None
        self._with_gradient: Function | None = None

    def __call__(self, *arguments: Any) -> Any:
        """Run the op. Where nothing traces or watches, this goes straight to the functions that the dispatcher
        would call: its round trips between C++ and Python cost more than a small model's kernels."""
        if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
            return self._dispatch(*arguments)
        if self._with_gradient is not None and torch.is_grad_enabled():
            return self._with_gradient(*arguments)
        return self._run(arguments)

    def _run(self, arguments: tuple[Any, ...]) -> Any:
        first = arguments[0] if arguments[0] is not None else arguments[1]
        first = first[0] if type(first) is list else first
        if type(first) is not torch.Tensor:
            return self._dispatch(*arguments)
        kernel = self._kernels.get("cpu" if first.is_cpu else first.device.type)
        return (kernel or self._composed or self._dispatch)(*arguments)

    def kernel(self, device: str, dtypes: Collection[torch.dtype] | None = None) -> Callable[[Function], Function]:
        """Register a device's kernel. It takes the op's arguments and then its outputs, which it fills.

        With `dtypes`, a first argument of any other dtype goes to the composed implementation.
        """

        def register(fill: Function) -> Function:
            def run(*arguments: Any) -> Any:
                if dtypes is not None and arguments[0].dtype not in dtypes and self._composed:
                    return self._composed(*arguments)
                outputs = self._allocate(*arguments)
                fill(*arguments, *(outputs if type(outputs) is tuple else (outputs,)))
                return outputs

            if device not in self._kernels:
                _LIBRARY.impl(self.name, lambda *arguments: self._kernels[device](*arguments), device.upper())
            self._kernels[device] = run
            return fill

        return register

    def composed(self, run: Function) -> Function:
        """Register an implementation, made of other ops, for devices without a kernel. It returns its outputs."""
        _LIBRARY.impl(self.name, run, "CompositeExplicitAutograd")
        self._composed = run
        return run

    def differentiable(self, save: Function, backward: Function) -> None:
        """Register the op's gradient, as `setup_context` and `backward` of an autograd function."""
        torch.library.register_autograd(f"turnout::{self.name}", backward, setup_context=save, lib=_LIBRARY)

        def forward(ctx: Any, *arguments: Any) -> Any:
            outputs = self._run(arguments)
            save(ctx, arguments, outputs)
            return outputs

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(self.name, (torch.autograd.Function,), methods)
        # `Function.apply` first looks through the arguments for functorch, whose transforms these ops do not serve.
        self._with_gradient = super(torch.autograd.Function, function).apply  # type: ignore[misc]


def op(schema: str) -> Callable[[Function], Op]:
    """Make an op of the function that allocates its outputs."""
    return lambda allocate: Op(schema, allocate)
