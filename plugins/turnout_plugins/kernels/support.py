"""What the native kernels can do on a device."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Support:
    """What a device package's `load(device, precision)` returns, once it has registered its kernels."""

    variant: str = ""
    """For the run's header."""
    gpu: bool = False
    dtypes: tuple[Any, ...] = ()
    """Those that the kernels take."""
    tiled: tuple[Any, ...] = ()
    """Those whose large matmuls run on Turnout's tile."""
