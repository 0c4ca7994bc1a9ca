"""Giving a model's projections their quantizers, and what those carry from step to step."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from turnout.contracts.precision import MatmulFormat
from turnout.contracts.weight import Weight
from turnout.model.adapter import Adapter
from turnout.model.layers import Linear
from turnout.model.quantizer import FP8_DTYPES, Fp8Quantizer, Int8Quantizer, Quantizer
from turnout.model.tallies import Tallying

_HEADROOM = (2.0, 2.0, 64.0)
"""For the input, the weight and the gradient: how many times its recent peak an operand may reach, at least."""
_LEAST_PEAK = (1.0, 0.25, 2.0**-90)
"""What starts at or near zero may grow many times over in a step, and has room for that."""
_DECAY = 0.98
"""Of the remembered peak at each step, so that one quiet batch does not set the scales."""


def quantize_projections(model: nn.Module, matmul: MatmulFormat, device: torch.device) -> None:
    """Those of the model's `blocks`. An adapter's own stay as they are."""
    blocks = model.get_submodule("blocks")
    adapters = {part for module in blocks.modules() if isinstance(module, Adapter) for part in module.modules()}
    layers = {name: each for name, each in blocks.named_modules() if isinstance(each, Linear) and each not in adapters}
    model.add_module("scaling", (_DelayedScaling if matmul == "fp8" else _RowScaling)(layers, device))


class _RowScaling(Tallying):
    """int8 needs nothing of earlier steps. This only drops the 8-bit weights after an update."""

    def __init__(self, layers: Mapping[str, Linear], device: torch.device) -> None:
        super().__init__()
        self.tally = torch.zeros(1, device=device)
        self._quantizers: list[Quantizer] = []
        for layer in layers.values():
            layer.quantizer = Int8Quantizer(layer.kernels)
            self._quantizers.append(layer.quantizer)

    def advance(self, total: Tensor, weights: Mapping[str, Weight], skipped: Tensor) -> None:
        for quantizer in self._quantizers:
            quantizer.forget()


class _DelayedScaling(Tallying):
    """Each scale is the power of two that fits its operand's recent peak over all ranks and micro-batches.

    So neither changes it. A step in which an operand outgrows its scale is skipped, and the next has room for it.
    """

    combine = "max"

    def __init__(self, layers: Mapping[str, Linear], device: torch.device) -> None:
        super().__init__()
        self._names, self._ready = list(layers), False
        # These are no buffers, which a policy would narrow. The tally's last row says whether any peak overflowed.
        self.tally = torch.zeros(len(layers) + 1, len(FP8_DTYPES), device=device)
        self._recent, self._scales = torch.zeros_like(self.tally[:-1]), torch.ones_like(self.tally[:-1])
        self._largest = torch.tensor([torch.finfo(dtype).max for dtype in FP8_DTYPES], device=device)
        self._headroom, self._least = (torch.tensor(values, device=device) for values in (_HEADROOM, _LEAST_PEAK))
        self._quantizers: list[Quantizer] = []
        for layer, scales, peaks in zip(layers.values(), self._scales, self.tally, strict=False):
            layer.quantizer = Fp8Quantizer(layer.kernels, scales, peaks)
            self._quantizers.append(layer.quantizer)

    def veto(self) -> Tensor | None:
        if not self._ready:
            return None
        overflowed = ~(self.tally[:-1] <= self._scales * self._largest).all()
        self.tally[-1] = overflowed
        return overflowed

    def advance(self, total: Tensor, weights: Mapping[str, Weight], skipped: Tensor) -> None:
        peaks = total[:-1]
        seen = peaks.isfinite() & (peaks > 0)
        self._recent.copy_(torch.where(seen, torch.maximum(peaks, _DECAY * self._recent), self._recent))
        self._rescale()

    def state(self) -> dict[str, list[float]] | None:
        return dict(zip(self._names, self._recent.tolist(), strict=True)) if self._ready else None

    def restore(self, state: Any) -> None:
        if list(state) == self._names:
            self._recent.copy_(torch.tensor(list(state.values())))
            self._rescale()

    @classmethod
    def figures(cls, totals: Sequence[Tensor]) -> dict[str, Tensor]:
        return {"fp8_overflow": totals[0][-1, 0]}

    def _rescale(self) -> None:
        exponents = torch.frexp(self._recent.maximum(self._least) * self._headroom / self._largest).exponent
        # The bits of a power of two, which are exact on every device.
        self._scales.copy_(((exponents + 127).clamp(1, 254) << 23).view(torch.float32))
        self._ready = True
        for quantizer in self._quantizers:
            quantizer.ready = True
            quantizer.forget()
