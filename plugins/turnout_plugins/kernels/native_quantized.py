"""Turnout's own kernels for 8-bit matmuls, behind the `Kernels` contract."""

from collections.abc import Sequence

import torch
from torch import Tensor

from turnout.api import ActivationKind, Quantized
from turnout_plugins.kernels import quantized
from turnout_plugins.kernels.activation import KINDS, activate_backward
from turnout_plugins.kernels.native_experts import ExpertKernels


class QuantizedKernels(ExpertKernels):
    """A part of `Native`. A CPU has int8 alone."""

    def quantize(self, x: Tensor, into: Quantized, own_scales: bool) -> None:
        if self._serves(x, into.dtype):
            quantized.quantize(x.contiguous(), list(into), own_scales)
        else:
            super().quantize(x, into, own_scales)

    def scaled_matmul(
        self,
        left: Tensor,
        left_scale: Tensor,
        right: Tensor,
        right_scale: Tensor | None,
        bias: Tensor | None,
        out: Tensor,
        add: bool = False,
    ) -> None:
        multiply = quantized.scaled_matmul if self._serves(out, left.dtype) else super().scaled_matmul
        multiply(left, left_scale, right, right_scale, bias, out, add)

    def activate_quantized(self, up: Tensor, gate: Tensor | None, kind: ActivationKind, into: Quantized) -> None:
        if self.support.gpu and self._serves(up, into.dtype):
            quantized.activate_quantized(up.contiguous(), _dense(gate), KINDS[kind], list(into))
        else:
            super().activate_quantized(up, gate, kind, into)

    def activate_backward_quantized(
        self, grad: Tensor, up: Tensor, gate: Tensor | None, kind: ActivationKind, into: Sequence[Quantized], wide: bool
    ) -> list[Tensor]:
        if not self._serves(up, into[0].dtype):
            return super().activate_backward_quantized(grad, up, gate, kind, into, wide)
        inputs, fused = (grad.contiguous(), up.contiguous(), _dense(gate)), into[0].dtype != torch.int8
        grads = [torch.empty_like(inputs[1]) for _ in into] if wide or not fused else []
        grad_up, grad_gate, *_ = [*grads, None, None]
        if fused:
            targets = list(into[0]), list(into[1]) if len(into) > 1 else []
            quantized.activate_backward_quantized(*inputs, KINDS[kind], grad_up, grad_gate, *targets)
        else:
            activate_backward(*inputs, None, KINDS[kind], None, grads[0], grad_gate, None)
            for each, target in zip(grads, into, strict=True):
                self.quantize(each, target, True)
        return grads if wide else []

    def _serves(self, wide: Tensor, narrow: torch.dtype) -> bool:
        return wide.dtype in self.support.dtypes and (self.support.gpu or narrow == torch.int8)


def _dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()
