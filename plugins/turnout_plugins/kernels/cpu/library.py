"""Loading the compiled library, and calling its functions."""

import ctypes
import struct
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from turnout_plugins.kernels.cpu.build import built
from turnout_plugins.kernels.selection import Unavailable

_TAGS = {torch.float32: 0, torch.bfloat16: 1, torch.int64: 0}


def address(tensor: Tensor) -> int:
    """A tensor's first element as `Floats` in csrc/cpu/vector.h has it, or as a plain pointer unless it is bf16."""
    if tensor.dtype not in _TAGS:
        raise TypeError(f"the CPU kernels do not take {tensor.dtype}")
    return tensor.data_ptr() + _TAGS[tensor.dtype]


class Library:
    """The kernels, built with these compiler flags and running on PyTorch's threads."""

    def __init__(self, flags: Sequence[str]) -> None:
        try:
            self._functions = ctypes.CDLL(str(built(flags)))
            aten = ctypes.CDLL(str(next(Path(torch.__file__).parent.glob("lib/libtorch_cpu.*"), torch._C.__file__)))
        except OSError as error:
            raise Unavailable(f"the kernels could not be built or loaded: {error}") from error
        pool = (aten.torch_parallel_for, aten.torch_get_num_threads)
        self.call("use_threads", *(ctypes.cast(function, ctypes.c_void_p).value for function in pool))

    def call(self, name: str, *fields: Tensor | float | None) -> None:
        """Run a kernel on the fields of its argument struct: contiguous tensors, None, integers and floats."""
        layout, values = "", []
        for field in fields:
            layout += "d" if type(field) is float else "q"
            if field is None or type(field) in (int, float, bool):
                values.append(field or 0)
            elif field.is_contiguous():  # type: ignore[union-attr]
                values.append(address(field))  # type: ignore[arg-type]
            else:
                raise ValueError(f"the CPU kernel {name} takes only contiguous tensors")
        if getattr(self._functions, f"turnout_{name}")(struct.pack(layout, *values)):
            raise MemoryError(f"the CPU kernel {name} could not get its working memory")
