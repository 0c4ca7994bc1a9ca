"""Cross-entropy fused with the output projection."""

from typing import Self

from pydantic import PrivateAttr

from turnout.api import CrossEntropy, Device, Loss, LossBuilder, Precision, WithKernels


class FusedCrossEntropy(WithKernels, LossBuilder):
    """Cross-entropy that holds the logits of a few tokens at a time."""

    holds_logits = False
    applies_cap = True
    operations = ("cross_entropy",)
    _device_type: str = PrivateAttr("cpu")

    def resolve(self, device: Device, precision: Precision) -> Self:
        resolved = self.model_copy()
        resolved._device_type = device.type
        return resolved

    def build(self) -> Loss:
        return CrossEntropy.on(self.runs_on, self._device_type)
