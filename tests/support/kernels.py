"""The native kernels on another build or another machine, and short ways to their arguments."""

from contextlib import contextmanager

import torch

from turnout.api import Head, Kernels, Rotation, rotary_angles
from turnout_plugins.kernels.native import Native, NativePreview
from turnout_plugins.kernels.support import Support

REFERENCE = Kernels()
CPU = Native(support=Support(dtypes=(torch.float32, torch.bfloat16), tiled=(torch.float32, torch.bfloat16)))
"""With every matmul on our tile."""
CUDA = NativePreview(support=Support(gpu=True, dtypes=(torch.float32, torch.bfloat16, torch.float16)))


class _Overriding(torch.library.Library):
    def impl(self, *arguments):
        super().impl(*arguments, allow_override=True)


@contextmanager
def cpu_tensors_go_to(launches):
    """Inside, the ops give CPU tensors to these launches, and each output starts as NaN."""
    library = _Overriding("turnout", "IMPL", "CPU")
    launches.register(library)
    torch._C._set_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)
        library._destroy()


def head(size, first_id=0, cap=None):
    return Head(None, size, first_id, cap=cap)


def rotation(positions, size, theta=1e4, magnitude=1.0):
    """Of `size` features."""
    return Rotation(positions, rotary_angles(positions.new_ones(()), size, theta), magnitude)
