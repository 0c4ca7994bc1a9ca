"""The built-in precision policies. They differ in what besides the matmuls is narrow."""

import torch

from turnout.api import DTYPES, Auto, Device, DtypeName, Precision, PrecisionPolicy


class _Policy(PrecisionPolicy):
    dtype: DtypeName | Auto = "auto"
    """Of the matmuls. `auto` is bf16 where the hardware has it, fp16 on older GPUs, else fp32."""

    def compute_dtype(self, device: Device) -> torch.dtype:
        return device.fastest_dtype if self.dtype == "auto" else DTYPES[self.dtype]


class Full(_Policy):
    """Only the matmuls run in `dtype`."""

    def build(self, device: Device) -> Precision:
        return Precision(compute=self.compute_dtype(device))


class Default(_Policy):
    """Parameters and buffers are in `dtype` too. This behaves like automatic mixed precision."""

    def build(self, device: Device) -> Precision:
        dtype = self.compute_dtype(device)
        return Precision(compute=dtype, parameter=dtype, buffer=dtype)


class Pure(_Policy):
    """Gradient reduction and the residual stream are in `dtype` too."""

    def build(self, device: Device) -> Precision:
        dtype = self.compute_dtype(device)
        return Precision(compute=dtype, parameter=dtype, reduction=dtype, buffer=dtype, residual=dtype)


class Custom(_Policy):
    """Each dtype is its own option."""

    param_dtype: DtypeName = "fp32"
    """Of the parameters, as they are gathered."""
    reduce_dtype: DtypeName = "fp32"
    """Of the gradients, as they are reduced."""
    buffer_dtype: DtypeName = "fp32"
    """Of floating-point buffers."""
    residual_dtype: DtypeName = "fp32"
    """Of the residual stream."""

    def build(self, device: Device) -> Precision:
        return Precision(
            compute=self.compute_dtype(device),
            parameter=DTYPES[self.param_dtype],
            reduction=DTYPES[self.reduce_dtype],
            buffer=DTYPES[self.buffer_dtype],
            residual=DTYPES[self.residual_dtype],
        )
