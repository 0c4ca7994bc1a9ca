"""Loading the compiled library, and calling its functions."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from turnout.api import Unavailable, internals
from turnout_plugins.kernels.cpu.build import built

_TAGS = {torch.float32: 0, torch.bfloat16: 1, torch.int64: 0, torch.int32: 0, torch.int8: 0}
_NUMBERS = {int, float, bool}
TAPE: ContextVar[list[Callable[[], object]] | None] = ContextVar("tape", default=None)
"""Where each call is also listed, while a step is being recorded."""


def address(tensor: Tensor) -> int:
    """A tensor's first element as `Floats` in csrc/cpu/vector.h has it, or as a plain pointer unless it is bf16."""
    tag = _TAGS.get(tensor.dtype)
    if tag is None or not tensor.is_cpu:
        raise TypeError(f"the CPU kernels do not take {tensor.dtype} on {tensor.device}")
    return tensor.data_ptr() + tag


def dense(tensor: Tensor) -> int:
    """The address of a tensor that has to be contiguous."""
    if not tensor.is_contiguous():
        raise ValueError("this CPU kernel takes only contiguous tensors")
    return address(tensor)


def _open(library: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(library))
    except OSError:
        # It may be damaged, or another machine's compiler made it. Build anew next time.
        library.unlink(missing_ok=True)
        raise


class Library:
    """The kernels, built with these compiler flags and running on PyTorch's threads."""

    def __init__(self, flags: Sequence[str]) -> None:
        try:
            self._functions = _open(built(flags))
            aten = ctypes.CDLL(str(next(Path(torch.__file__).parent.glob("lib/libtorch_cpu.*"), internals.extension)))
        except OSError as error:
            raise Unavailable(f"the kernels could not be built or loaded: {error}") from error
        self._kernels: dict[str, tuple[Any, Callable[..., bytes]]] = {}
        pool = (aten.torch_parallel_for, aten.torch_get_num_threads)
        self.call("use_threads", *(ctypes.cast(function, ctypes.c_void_p).value for function in pool))

    def call(self, name: str, *fields: Any) -> None:
        """Run a kernel on the fields of its argument struct: contiguous tensors, None, integers and floats."""
        if name not in self._kernels:
            layout = struct.Struct("".join("d" if type(field) is float else "q" for field in fields))
            self._kernels[name] = getattr(self._functions, f"turnout_{name}"), layout.pack
        function, pack = self._kernels[name]
        packed = pack(*[field if type(field) in _NUMBERS else 0 if field is None else dense(field) for field in fields])
        if (tape := TAPE.get()) is not None:
            tape.append(partial(_run, function, packed, fields))
        _run(function, packed)


def _run(function: Any, packed: bytes, kept: object = None) -> None:
    """`packed` holds bare addresses, so a recorded call has `kept` keep their tensors alive."""
    if function(packed):
        raise MemoryError(f"the CPU kernel {function.__name__} could not get its working memory")
