"""AdamW on many fp32 tensors, as one pass over each that also unscales and clips its gradient."""

from typing import Any

import torch
from torch import Tensor

from turnout_plugins.kernels.op import op


def reference(
    values: list[Tensor],
    grads: list[Tensor],
    first: list[Tensor],
    second: list[Tensor],
    steps: list[Tensor],
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    divisor: Tensor,
    skip: Tensor,
) -> None:
    """PyTorch's fused kernel, called directly: constructing a `torch.optim` class imports the whole compiler."""
    skipped = skip.float()
    torch._foreach_add_(steps, [1 - skipped] * len(steps))
    torch._fused_adamw_(
        values,
        grads,
        first,
        second,
        [],
        steps,
        lr=lr,
        beta1=beta1,
        beta2=beta2,
        weight_decay=weight_decay,
        eps=eps,
        amsgrad=False,
        maximize=False,
        grad_scale=divisor,
        found_inf=skipped,
    )


@op(
    "adamw(Tensor(a!)[] values, Tensor[] grads, Tensor(b!)[] first, Tensor(c!)[] second, Tensor(d!)[] steps, float lr, "
    "float beta1, float beta2, float weight_decay, float eps, Tensor divisor, Tensor skip) -> ()"
)
def adamw(*arguments: Any) -> None:
    """Update the values, both moments and the 0-dim step counts with `grads / divisor`, unless `skip` is true."""
