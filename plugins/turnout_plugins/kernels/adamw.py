"""AdamW on many fp32 tensors, as one pass over each that also unscales and clips its gradient."""

from torch import Tensor

from turnout_plugins.kernels.op import op

Tensors = list[Tensor]


@op(
    "adamw(Tensor(a!)[] values, Tensor[] grads, Tensor(b!)[] first, Tensor(c!)[] second, Tensor(d!)[] steps, "
    "float[] rates, Tensor divisor, Tensor skip) -> ()"
)
def adamw(
    values: Tensors,
    grads: Tensors,
    first: Tensors,
    second: Tensors,
    steps: Tensors,
    rates: list[float],
    divisor: Tensor,
    skip: Tensor,
) -> None:
    """`Kernels.adamw`. `rates` has the fields of an `AdamRates`."""
