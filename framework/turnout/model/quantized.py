"""A matrix in 8 bits, and the plain PyTorch that makes and multiplies such matrices."""

from typing import NamedTuple

import torch
from torch import Tensor

from turnout.model.functions import widen


class Quantized(NamedTuple):
    """Where a (rows, width) matrix is written in 8 bits. The matrix times any `factors` is about `values * scale`."""

    values: Tensor | None
    """(rows, width), in int8 or an fp8 dtype. What does not fit is clamped."""
    transposed: Tensor | None
    """The same as a contiguous (width, rows). One of the two is given, or both."""
    scale: Tensor
    """In fp32: 0-dim for fp8, and (rows,) for int8."""
    peak: Tensor | None = None
    """0-dim fp32. It is raised to the matrix's largest magnitude, and stays not finite once it has been."""
    factors: Tensor | None = None
    """(width,) in fp32."""

    @property
    def dtype(self) -> torch.dtype:
        return next(part.dtype for part in self[:2] if part is not None)


def row_scales(largest: Tensor) -> Tensor:
    """Those of int8, from each row's largest magnitude."""
    return largest.float().clamp(min=1e-30) * (1 / 127)


def quantize(x: Tensor, into: Quantized, own_scales: bool) -> None:
    """The reference of `Kernels.quantize`."""
    real = x.float() if into.factors is None else x.float() * into.factors
    if own_scales:
        into.scale.copy_(row_scales(real.abs().amax(1)))
    if into.peak is not None and real.numel():
        into.peak.copy_(torch.maximum(into.peak, real.abs().amax()))
    scaled = real * (1 / into.scale).view(-1, 1)
    limit = 127 if into.dtype == torch.int8 else torch.finfo(into.dtype).max
    values = (scaled.round_() if into.dtype == torch.int8 else scaled).clamp_(-limit, limit).to(into.dtype)
    for target, source in ((into.values, values), (into.transposed, values.T)):
        if target is not None:
            target.copy_(source)


def scaled_product(left: Tensor, left_scale: Tensor, right: Tensor, right_scale: Tensor | None) -> Tensor:
    """`left @ right.T` with their scales, in fp32. Each product of two 8-bit values is exact in it."""
    with torch.autocast(left.device.type, enabled=False):
        sums = left.float() @ right.float().T
    sums *= widen(left_scale).view(-1, 1)
    return sums if right_scale is None else sums.mul_(right_scale)
