"""Bias, dropout, residual addition and a norm, in one pass. Any of them may be left out.

    stream = x + dropout(branch + bias)
    normed = norm(stream) * gain + shift

Without `branch` there is no `stream`, and `x` is normed. Without `gain` there is no `normed`. Without `keys`
there is no dropout. Activations are (batch, rows, width), `keys` is (batch,), `positions` is (batch, rows) and
`site` is 0-dim. `stream` has the dtype of `x`, or of `branch` when that is alone, and is rounded to it before the norm.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from turnout.api import dropout_mask, widen
from turnout_plugins.kernels.op import op

Maybe = Tensor | None


def reference(
    x: Maybe,
    branch: Maybe,
    bias: Maybe,
    keys: Maybe,
    positions: Maybe,
    site: Maybe,
    rate: float,
    gain: Maybe,
    shift: Maybe,
    eps: float,
    rms: bool,
    dtype: torch.dtype,
) -> tuple[Maybe, Maybe, None]:
    stream = normed = None
    if branch is not None:
        added = widen(branch) if bias is None else widen(branch) + bias
        if keys is not None and positions is not None and site is not None:
            added = added * dropout_mask(keys, positions, site, added.shape[-1], rate) * (1 / (1 - rate))
        x = stream = added.to(branch.dtype) if x is None else (x + added).to(x.dtype)
    if x is not None and gain is not None:
        if rms:
            normed = F.rms_norm(widen(x), gain.shape, widen(gain), eps).to(dtype)
        else:
            normed = F.layer_norm(widen(x), gain.shape, widen(gain), None if shift is None else widen(shift), eps)
            normed = normed.to(dtype)
    return stream, normed, None


@op(
    "add_norm(Tensor? x, Tensor? branch, Tensor? bias, Tensor? keys, Tensor? positions, Tensor? site, float rate, "
    "Tensor? gain, Tensor? shift, float eps, bool rms, ScalarType dtype) -> (Tensor?, Tensor?, Tensor?)"
)
def add_norm(*arguments: Any) -> tuple[Maybe, Maybe, Maybe]:
    """`stream`, `normed` in `dtype`, and each row's mean and inverse deviation as (batch, rows, 2) in fp32."""
    x, branch, *_, gain, _, _, _, dtype = arguments
    like = branch if x is None else x
    stream = None if branch is None else torch.empty_like(like)
    if gain is None:
        return stream, None, None
    return stream, torch.empty_like(like, dtype=dtype), like.new_empty((*like.shape[:-1], 2), dtype=torch.float32)


@op(
    "add_norm_backward(Tensor? grad_stream, Tensor? grad_normed, Tensor? stream, Tensor? stats, Tensor? bias, "
    "Tensor? keys, Tensor? positions, Tensor? site, float rate, Tensor? gain, Tensor? shift, bool rms, "
    "ScalarType? x_dtype, ScalarType? branch_dtype) -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)"
)
def add_norm_backward(*arguments: Any) -> tuple[Maybe, ...]:
    """The gradients of `x`, `branch`, `bias`, `gain` and `shift`. The first two are wanted if they have a dtype.

    `stream` is what was normed. It is given, with `grad_normed` and `stats`, exactly when `gain` is.
    """
    grad_stream, grad_normed, _, _, bias, *_, gain, shift, _, x_dtype, branch_dtype = arguments
    like = grad_normed if grad_stream is None else grad_stream
    return (
        *(None if dtype is None else torch.empty_like(like, dtype=dtype) for dtype in (x_dtype, branch_dtype)),
        *(None if parameter is None else torch.empty_like(parameter) for parameter in (bias, gain, shift)),
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    x, branch, bias, keys, positions, site, ctx.rate, gain, shift, _, ctx.rms, _ = inputs
    stream, _, stats = output
    ctx.dtypes = [None if part is None else part.dtype for part in (x, branch)]
    ctx.set_materialize_grads(False)
    source = None if gain is None else x if stream is None else stream
    ctx.save_for_backward(source, stats, bias, keys, positions, site, gain, shift)


def _backward(ctx: Any, grad_stream: Maybe, grad_normed: Maybe, _: Maybe) -> tuple[Maybe, ...]:
    source, stats, bias, keys, positions, site, gain, shift = ctx.saved_tensors
    if grad_normed is None:
        source = stats = gain = shift = None
    x_dtype, branch_dtype = ctx.dtypes
    # With no norm, the stream's gradient is that of `x` as it stands.
    passes = grad_normed is None and x_dtype is not None
    grads = [None if grad is None else grad.contiguous() for grad in (grad_stream, grad_normed)]
    dropout = (keys, positions, site, ctx.rate)
    x, branch, bias, gain, shift = add_norm_backward(
        *grads, source, stats, bias, *dropout, gain, shift, ctx.rms, None if passes else x_dtype, branch_dtype
    )
    return grad_stream if passes else x, branch, bias, None, None, None, None, gain, shift, None, None, None


add_norm.differentiable(_save, _backward)
