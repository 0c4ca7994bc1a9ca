"""Kernels for NVIDIA GPUs. Each is compiled at its first use, for the widths and dtypes that it is given."""

from functools import cache

import torch

from turnout.api import DTYPE_NAMES, Device, Precision
from turnout_plugins.kernels import cross_entropy
from turnout_plugins.kernels.cuda.launches import Launches
from turnout_plugins.kernels.selection import Offer, Unavailable

_OPERATIONS = frozenset(
    {"add_norm", "activation", "rope", "heads", "centered_norm", "linear", "cross_entropy", "adamw"}
)
_PREFERRED = frozenset({"add_norm", "activation", "cross_entropy"})
"""Those that have been seen to be right, and faster than compiled PyTorch, on a real GPU. See `make gpu-check`."""


def load(device: Device, precision: Precision) -> Offer:
    """Register the kernels, and prove on this GPU that one can be compiled and run."""
    dtypes = {precision.compute, precision.parameter, precision.residual}
    if unknown := dtypes - DTYPE_NAMES.keys():
        raise Unavailable(f"there are none for {unknown.pop()}")
    if torch.bfloat16 in dtypes and device.fastest_dtype != torch.bfloat16:
        raise Unavailable("bf16 needs an Ampere GPU or a later one")
    if device.present:
        try:
            _register()
            cross_entropy.logsumexp(torch.zeros(1, 1, device=device.torch), 1)
        except (ImportError, OSError, RuntimeError, AssertionError) as error:
            raise Unavailable(str(error).partition("\n")[0]) from error
    return Offer("CUDA", _OPERATIONS, _PREFERRED)


@cache
def _register() -> None:
    from turnout_plugins.kernels.cuda.driver import gpu

    for op, launch in Launches(gpu).by_op().items():
        op.kernel("cuda")(launch)
