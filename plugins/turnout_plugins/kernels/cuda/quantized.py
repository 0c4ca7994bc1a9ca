"""The launches of the 8-bit operations. The matmuls themselves are cuBLASLt's, through PyTorch."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from turnout.api import Quantized, internals
from turnout_plugins.kernels import quantized
from turnout_plugins.kernels.cuda.grid import (
    Grid,
    access,
    aligned,
    as_rows,
    ceil,
    strips,
    threads_for,
    tiles,
)
from turnout_plugins.kernels.cuda.launches import Launches
from turnout_plugins.kernels.norm import Maybe
from turnout_plugins.kernels.op import implement
from turnout_plugins.kernels.quantized import Into

_MULTIPLE = 16
"""Of which cuBLASLt wants the sizes of an 8-bit matmul to be."""


@dataclass(frozen=True)
class QuantizedLaunches(Launches):
    """All launches: those of the wide operations, and these."""

    def register(self, device: torch.library.Library) -> None:
        super().register(device)
        implement(device, quantized.quantize, self.quantize)
        implement(device, quantized.scaled_matmul, self.scaled_matmul)
        implement(device, quantized.activate_quantized, self.activate_quantized)
        implement(device, quantized.activate_backward_quantized, self.activate_backward_quantized)

    def quantize(self, _: None, /, x: Tensor, into: Into, own_scales: bool) -> None:
        target = Quantized._make(into)
        if own_scales:
            self._by_rows("quantize.cu", "quantize_rows", [x], target)
        if not own_scales or target.transposed is not None:
            grid, sizes = tiles(self.machine(x.device), x, *into[:2], target.factors, resident=6)
            grid.run("quantize.cu", "quantize", (*sizes, target.dtype == torch.int8), x, len(x), *into)

    def activate_quantized(self, _: None, /, up: Tensor, gate: Maybe, kind: int, into: Into) -> None:
        if (target := Quantized._make(into)).dtype == torch.int8:
            self._by_rows("activation.cu", "activate_int8", [up, gate], target, kind)
        else:
            grid, sizes = tiles(self.machine(up.device), up, gate, *into[:2], resident=5)
            grid.run("activation.cu", "activate_fp8", (*sizes, kind), up, gate, len(up), *into[:4])

    # fmt: off
    def activate_backward_quantized(
        self, _: None, /, grad: Tensor, up: Tensor, gate: Maybe, kind: int, grad_up: Maybe, grad_gate: Maybe,
        into_up: Into, into_gate: Into,
    ) -> None:
        inputs, wide = (grad, up, gate), (grad_up, grad_gate)
        of_up, of_gate = into_up[:4], into_gate[:4] or [None] * 4
        grid, sizes = tiles(self.machine(up.device), *inputs, *wide, *of_up[:2], *of_gate[:2], resident=4)
        grid.run("activation.cu", "activate_backward_fp8", (*sizes, kind), *inputs, len(up), *wide, *of_up, *of_gate)

    def scaled_matmul(
        self, _: None, /, left: Tensor, left_scale: Tensor, right: Tensor, right_scale: Maybe, bias: Maybe, out: Tensor,
        add: bool,
    ) -> None:
        if not out.numel():
            return
        operands = _padded(left, rows=max(len(left), _MULTIPLE + 1)), _padded(right, rows=_round_up(len(right))).T
        if left.dtype == torch.int8:
            self._dequantize(internals.int_mm(*operands), left_scale, right_scale, bias, out, add)
            return
        # The tensor cores' own accumulator drops low bits, which only the forward pass's short sums can afford.
        options = {"out_dtype": out.dtype, "use_fast_accum": left.dtype == right.dtype}
        scales = aligned(left_scale), aligned(right_scale)
        fits = out.shape == (len(operands[0]), operands[1].shape[1])
        if fits and not add and (bias is None or out.dtype != torch.float32):
            internals.scaled_mm(*operands, *scales, aligned(bias), **options, out=out)
        elif add:
            out += internals.scaled_mm(*operands, *scales, **options)[: len(left), : len(right)]
        else:
            result = internals.scaled_mm(*operands, *scales, **options)[: len(left), : len(right)]
            torch.add(result, 0 if bias is None else bias, out=out)
    # fmt: on

    def _by_rows(self, file: str, function: str, inputs: list[Any], target: Quantized, *constants: int) -> None:
        rows, width = as_rows(inputs[0])
        grid = Grid(self.machine(inputs[0].device), rows, threads_for(width, each=32, most=512))
        vector = access(width, *inputs, target.values, target.factors)
        grid.run(file, function, (width, vector, *constants), *inputs, target.values, target.scale, target.factors)

    def _dequantize(self, sums: Tensor, left: Tensor, right: Maybe, bias: Maybe, out: Tensor, add: bool) -> None:
        (rows, width), at_once = out.shape, 2
        vector = access(width, out, right, bias)
        grid, _ = strips(self.machine(out.device), width // vector, ceil(rows, at_once), summing=False)
        constants = width, vector, at_once, sums.shape[1], add
        grid.run("quantize.cu", "dequantize", constants, sums, left, right, bias, rows, out)


def _round_up(size: int) -> int:
    return max(1, ceil(size, _MULTIPLE)) * _MULTIPLE


def _padded(operand: Tensor, rows: int) -> Tensor:
    """With zeros, to these rows and a depth that cuBLASLt takes."""
    extra = 0, _round_up(operand.shape[1]) - operand.shape[1], 0, rows - len(operand)
    return F.pad(operand.view(torch.uint8), extra).view(operand.dtype) if any(extra) else aligned(operand)
