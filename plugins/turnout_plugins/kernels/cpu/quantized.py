"""The CPU's kernels around PyTorch's int8 matmul."""

from dataclasses import dataclass

import torch
from torch import Tensor

from turnout.api import Quantized, internals
from turnout_plugins.kernels import quantized
from turnout_plugins.kernels.cpu.library import Library
from turnout_plugins.kernels.norm import Maybe
from turnout_plugins.kernels.op import implement
from turnout_plugins.kernels.quantized import Into

_SUMS_AT_ONCE = 2**20
"""Few enough that they are scaled from the cache, and enough that packing the weight again costs little."""


@dataclass(frozen=True)
class QuantizedLaunches:
    library: Library

    def register(self, device: torch.library.Library) -> None:
        implement(device, quantized.quantize, self.quantize)
        implement(device, quantized.scaled_matmul, self.scaled_matmul)

    def quantize(self, _: None, /, x: Tensor, into: Into, own_scales: bool) -> None:
        values, transposed, scale, _peak, factors = Quantized._make(into)
        values = torch.empty_like(x, dtype=torch.int8) if values is None else values
        if (values.shape, scale.shape) != (x.shape, x.shape[:1]) or (
            factors is not None and len(factors) != x.shape[1]
        ):
            raise ValueError("quantize takes a matrix, with a scale for each row and any factors for each column")
        self.library.call("quantize", x, factors, values, scale, *x.shape, own_scales)
        if transposed is not None:
            transposed.copy_(values.T)

    # fmt: off
    def scaled_matmul(
        self, _: None, /, left: Tensor, left_scale: Tensor, right: Tensor, right_scale: Maybe, bias: Maybe, out: Tensor,
        add: bool,
    ) -> None:
        columns = [len(each) for each in (right, right_scale, bias) if each is not None]
        if {len(left), len(left_scale)} != {len(out)} or set(columns) != {out.shape[1]}:
            raise ValueError("scaled_matmul takes a scale for each row of each matrix, and a bias for each column")
        rows = max(256, _SUMS_AT_ONCE // max(1, len(right)))
        for part, scale, target in zip(left.split(rows), left_scale.split(rows), out.split(rows), strict=True):
            sums = internals.int_mm(part, right.T)
            self.library.call("dequantize", sums, scale, right_scale, bias, target, *target.shape, add)
    # fmt: on
