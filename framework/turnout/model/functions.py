"""The mathematics of the layers in plain PyTorch, for blocks that want it as functions."""

import torch
from torch import Tensor

from turnout.model.random import fold


def widen(x: Tensor) -> Tensor:
    """`x` in fp32 or wider, the precision of statistics, angles and losses."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def dropout_mask(keys: Tensor, positions: Tensor, site: Tensor | int, width: int, rate: float) -> Tensor:
    """Which features are kept, as (batch, rows, width) booleans, from (batch,) keys and (batch, rows) positions."""
    rows = fold(fold(keys, site)[:, None], positions)
    return fold(rows[..., None], torch.arange(width, device=keys.device)) >= int(rate * 2**32)


def rotary_angles(positions: Tensor, head_dim: int, theta: float) -> Tensor:
    """(batch, length) positions to (batch, length, head_dim / 2) fp32 angles."""
    exponents = torch.arange(0, head_dim, 2, device=positions.device, dtype=torch.float32) / head_dim
    return positions[..., None] * (1 / theta**exponents)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Rotary positions on (batch, length, heads, head_dim): feature `i` pairs with `i + head_dim / 2`."""
    first, second = widen(x).chunk(2, dim=-1)
    cos, sin = angles.cos()[:, :, None], angles.sin()[:, :, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


def gradient_dtype(weight: Tensor) -> torch.dtype:
    """The dtype in which autograd keeps a weight's gradient. A matmul that writes it so saves a cast."""
    # The compiler cannot trace a look at it.
    return (not torch.compiler.is_compiling() and weight.is_leaf and weight.grad_dtype) or weight.dtype


def matmul_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which autocast would multiply `x`, for an op that autocast does not reach."""
    device = "cpu" if x.is_cpu else x.device.type
    narrowed = torch.is_autocast_enabled(device) and x.dtype != torch.float64
    return torch.get_autocast_dtype(device) if narrowed else x.dtype
