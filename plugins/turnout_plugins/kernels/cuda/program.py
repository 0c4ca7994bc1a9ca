"""One kernel, specialised for the arguments of a launch."""

import ctypes
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Argument = Tensor | int | float | None
Kind = torch.dtype | type

_C_TYPES: dict[Kind, str] = {
    torch.float32: "float*",
    torch.float16: "fp16*",
    torch.bfloat16: "bf16*",
    torch.float8_e4m3fn: "e4m3*",
    torch.float8_e5m2: "e5m2*",
    torch.int8: "int8*",
    torch.int32: "int*",
    torch.int64: "Index*",
    type(None): "Absent*",
    int: "Index",
    float: "float",
}


class Program(NamedTuple):
    """All that the machine code depends on."""

    file: str
    function: str
    threads: int
    resident: int
    """How many blocks must fit on a multiprocessor at once, which limits a thread's registers."""
    constants: tuple[int, ...]
    """The function's template arguments after the first, which is `threads`."""
    kinds: tuple[Kind, ...]

    @property
    def entry(self) -> str:
        return f"turnout_{self.function}"

    @property
    def source(self) -> str:
        """An entry point with the launch's own types, so the compiler checks them against the function's."""
        parameters = ", ".join(f"{_C_TYPES[kind]} a{n}" for n, kind in enumerate(self.kinds))
        constants = ", ".join(str(int(constant)) for constant in (self.threads, *self.constants))
        arguments = ", ".join(f"a{n}" for n in range(len(self.kinds)))
        return (
            f'#include "{self.file}"\n'
            f'extern "C" __global__ void __launch_bounds__({self.threads}, {self.resident})\n'
            f"{self.entry}({parameters}) {{ {self.function}<{constants}>({arguments}); }}\n"
        )


def kinds_of(arguments: Sequence[Argument]) -> tuple[Kind, ...]:
    return tuple([argument.dtype if isinstance(argument, Tensor) else type(argument) for argument in arguments])


def parameter_block(arguments: Sequence[Argument]) -> ctypes.Array[ctypes.c_char]:
    """Arguments as the driver takes them: the address of each, followed here by the values themselves."""
    count = len(arguments)
    block = ctypes.create_string_buffer(16 * count)
    first = ctypes.addressof(block) + 8 * count
    layout = "".join(["f4x" if isinstance(argument, float) else "q" for argument in arguments])
    values = [address(argument) if isinstance(argument, Tensor) else argument or 0 for argument in arguments]
    struct.pack_into(f"={count}Q{layout}", block, 0, *range(first, first + 8 * count, 8), *values)
    return block


def address(tensor: Tensor) -> int:
    if not tensor.is_contiguous():
        raise ValueError(f"Turnout's kernels take contiguous tensors, and one has strides {tensor.stride()}.")
    return tensor.data_ptr()
