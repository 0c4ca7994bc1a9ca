"""`torch.library` ops whose outputs are allocated in one place, for every device and for tracing."""

from collections.abc import Callable
from typing import Any, Concatenate

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("turnout", "FRAGMENT")
_allocators: dict[Any, Any] = {}


def op[**Arguments, Outputs](schema: str) -> Callable[[Callable[Arguments, Outputs]], Callable[Arguments, Outputs]]:
    """Make `torch.ops.turnout.NAME` of a function that returns its outputs, uninitialized.

    That function is also the fake implementation. Tensors must be contiguous unless the op says otherwise.
    """

    def define(allocate: Callable[Arguments, Outputs]) -> Callable[Arguments, Outputs]:
        name = _LIBRARY.define(schema)
        torch.library.register_fake(f"turnout::{name}", allocate, lib=_LIBRARY)
        defined: Callable[Arguments, Outputs] = getattr(torch.ops.turnout, name).default
        _allocators[defined] = allocate
        return defined

    return define


def implement[**Arguments, Outputs](
    library: torch.library.Library,
    defined: Callable[Arguments, Outputs],
    fill: Callable[Concatenate[Outputs, Arguments], None],
) -> None:
    """Give an op its kernel on the library's device. The kernel takes the outputs to fill, and then the arguments."""
    allocate: Callable[Arguments, Outputs] = _allocators[defined]

    def kernel(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Outputs:
        outputs = allocate(*args, **kwargs)
        fill(outputs, *args, **kwargs)
        return outputs

    library.impl(defined, kernel)


def cast[Maybe: (Tensor, Tensor | None)](x: Maybe, dtype: torch.dtype) -> Maybe:
    """As an op takes it: contiguous, and in this dtype."""
    return x if x is None else (x if x.dtype == dtype else x.to(dtype)).contiguous()
