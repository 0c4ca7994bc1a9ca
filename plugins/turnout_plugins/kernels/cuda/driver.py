"""Running kernels on a GPU, in PyTorch's context and on its current stream."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from cuda.bindings import driver

from turnout.api import internals
from turnout_plugins.kernels.cuda.compiler import cached_cubin, checked
from turnout_plugins.kernels.cuda.program import Argument, Program, parameter_block


class Gpu:
    """One device, and the kernels loaded on it."""

    def __init__(self, index: int) -> None:
        properties = torch.cuda.get_device_properties(index)
        self.multiprocessors: int = properties.multi_processor_count
        self.architecture: int = 10 * properties.major + properties.minor
        checked(driver.cuInit(0))
        self._index, self._context = index, checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(index))))
        self._functions: dict[Program, Any] = {}

    def run(self, program: Program, blocks: int, arguments: Sequence[Argument]) -> None:
        """Queue a kernel, compiling it if this is its first use."""
        parameters, stream = parameter_block(arguments), internals.current_raw_stream(self._index)
        # The calling thread, such as autograd's, may have another device's context, or none yet.
        checked(driver.cuCtxPushCurrent(self._context))
        try:
            function = self._functions.get(program) or self._load(program)
            grid = (blocks, 1, 1, program.threads, 1, 1)
            checked(driver.cuLaunchKernel(function, *grid, 0, stream, ctypes.addressof(parameters), 0))
        finally:
            checked(driver.cuCtxPopCurrent())

    def _load(self, program: Program) -> Any:
        module = checked(driver.cuModuleLoadData(cached_cubin(program, self.architecture)))
        function = self._functions[program] = checked(driver.cuModuleGetFunction(module, program.entry.encode()))
        return function


@cache
def gpu(device: torch.device) -> Gpu:
    return Gpu(device.index)
