"""Counter-based random numbers: each is a function of where it is used, so there is no state to keep.

A key is a 32-bit value. The functions give the same bits on Python integers and on int64 arrays and
tensors, and no product leaves 63 bits. `csrc/common` has the same arithmetic for the kernels.
"""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Bits = TypeVar("Bits", int, NDArray[np.int64], Tensor)

_MASK = 0xFFFFFFFF


def _mix[Bits: (int, NDArray[np.int64], Tensor)](x: Bits) -> Bits:
    """A bijection of 32-bit values. The multipliers are those found by the hash-prospector project."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _MASK
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _MASK
    return x ^ (x >> 15)


def fold[Bits: (int, NDArray[np.int64], Tensor)](key: Bits | int, counter: Bits | int) -> Bits:
    """A new key from a key and the low 32 bits of a counter. Arrays broadcast."""
    # The same bits as adding 0x9E3779B9, which a compiled GPU graph could not hold in its 32-bit indices.
    shifted: Any = (counter - 0x61C88647) & _MASK
    combined: Bits = key ^ _mix(shifted)
    return _mix(combined)


def named_key(seed: int, name: str) -> int:
    """The key of one use of a seed, such as a parameter's name."""
    key = 0
    for counter in (seed >> 32, seed, *name.encode()):
        key = fold(key, counter)
    return key


def sample_keys(seed: int, order: NDArray[np.int64]) -> NDArray[np.int64]:
    """The dropout keys of the samples at these positions in the run's global order."""
    return fold(fold(named_key(seed, "dropout"), order >> 32), order)
