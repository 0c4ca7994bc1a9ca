"""The ops of 8-bit matmuls. Each `into` is the fields of a `Quantized`, and `Kernels` has each op's definition."""

from torch import Tensor

from turnout_plugins.kernels.norm import Maybe
from turnout_plugins.kernels.op import op

Into = list[Maybe]


@op("quantize(Tensor x, Tensor(a!)?[] into, bool own_scales) -> ()")
def quantize(x: Tensor, into: Into, own_scales: bool) -> None: ...


@op(
    "scaled_matmul(Tensor left, Tensor left_scale, Tensor right, Tensor? right_scale, Tensor? bias, Tensor(a!) out, "
    "bool add) -> ()"
)
def scaled_matmul(
    left: Tensor, left_scale: Tensor, right: Tensor, right_scale: Maybe, bias: Maybe, out: Tensor, add: bool
) -> None: ...


@op("activate_quantized(Tensor up, Tensor? gate, int kind, Tensor(a!)?[] into) -> ()")
def activate_quantized(up: Tensor, gate: Maybe, kind: int, into: Into) -> None:
    """On a GPU alone."""


@op(
    "activate_backward_quantized(Tensor grad, Tensor up, Tensor? gate, int kind, Tensor(a!)? grad_up, "
    "Tensor(b!)? grad_gate, Tensor(c!)?[] into_up, Tensor(d!)?[] into_gate) -> ()"
)
def activate_backward_quantized(
    grad: Tensor, up: Tensor, gate: Maybe, kind: int, grad_up: Maybe, grad_gate: Maybe, into_up: Into, into_gate: Into
) -> None:
    """To fp8, on a GPU alone. The wide gradients are written if they are given."""
