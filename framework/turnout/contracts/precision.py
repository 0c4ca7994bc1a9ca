"""A precision policy gets a device and gives dtypes. It never touches a model or an optimizer."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Literal

import torch

from turnout.base.hardware import Device
from turnout.contracts.options import Options

DtypeName = Literal["bf16", "fp16", "fp32"]
MatmulFormat = Literal["fp8", "int8"]
DTYPES: dict[DtypeName, torch.dtype] = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Precision:
    """The dtypes of a run. Stored weights, optimizer state, norm statistics and the loss are always fp32."""

    compute: torch.dtype = torch.float32
    """Matmuls."""
    parameter: torch.dtype = torch.float32
    """Parameters as the model's forward pass sees them."""
    reduction: torch.dtype = torch.float32
    """Gradients on their way between ranks."""
    buffer: torch.dtype = torch.float32
    """Floating-point buffers."""
    residual: torch.dtype = torch.float32
    """The activations that pass from block to block."""
    matmul: MatmulFormat | None = None
    """In which the blocks' projections multiply while they train. The core sets it from the policy's option."""

    @property
    def dtypes(self) -> dict[str, torch.dtype]:
        return {part: dtype for part, dtype in vars(self).items() if part != "matmul"}

    @property
    def needs_loss_scaling(self) -> bool:
        """Whether gradients pass through a dtype in which they would underflow."""
        return torch.float16 in (self.compute, self.parameter, self.reduction, self.residual)


class PrecisionPolicy(Options):
    """The contract of the `precision` kind."""

    matmul: MatmulFormat | None = None
    """Multiply the blocks' projections in 8 bits while they train. Weights are still stored in fp32."""

    @abstractmethod
    def build(self, device: Device) -> Precision:
        """The dtypes to use on this device."""
