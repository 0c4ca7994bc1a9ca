"""Kernels for NVIDIA GPUs. Each is compiled at its first use, for the widths and dtypes that it is given."""

__lazy_modules__ = ["turnout_plugins.kernels.cuda.driver"]

from functools import cache

import torch

from turnout.api import DTYPE_NAMES, Device, Precision, Unavailable
from turnout_plugins.kernels import cross_entropy
from turnout_plugins.kernels.cuda.driver import gpu
from turnout_plugins.kernels.cuda.quantized import QuantizedLaunches
from turnout_plugins.kernels.support import Support

_IMPLEMENTATIONS = torch.library.Library("turnout", "IMPL", "CUDA")


def load(device: Device, precision: Precision) -> Support:
    """Register the kernels, and prove on this GPU that one can be compiled and run."""
    dtypes = {precision.compute, precision.parameter, precision.residual}
    if unknown := dtypes - DTYPE_NAMES.keys():
        raise Unavailable(f"there are none for {unknown.pop()}")
    if torch.bfloat16 in dtypes and device.fastest_dtype != torch.bfloat16:
        raise Unavailable("bf16 needs an Ampere GPU or a later one")
    if device.present:
        try:
            _register()
            cross_entropy.logsumexp(torch.zeros(1, 1, device=device.torch), 1, 0.0)
        except (ImportError, OSError, RuntimeError, AssertionError) as error:
            raise Unavailable(str(error).partition("\n")[0]) from error
    return Support("CUDA", gpu=True, dtypes=tuple(DTYPE_NAMES))


@cache
def _register() -> None:
    QuantizedLaunches(gpu).register(_IMPLEMENTATIONS)
