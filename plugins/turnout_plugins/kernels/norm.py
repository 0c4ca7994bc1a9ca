"""Dropout, the residual sum and a norm, in one pass. Any of them may be left out.

    stream = x + dropout(branch)
    normed = norm(stream) * gain + shift

Without `branch` there is no `stream`, and `x` is normed. Without `gain` there is no `normed`. Without `keys`
there is no dropout. Activations are (batch, rows, width), `keys` is (batch,), `positions` is (batch, rows) and
`site` is 0-dim. `stream` has the dtype of `x`, or of `branch` when that is alone, and is rounded to it before the norm.
"""

from typing import Any, cast

import torch
from torch import Tensor

from turnout.api import DropoutSite
from turnout_plugins.kernels.op import op

Maybe = Tensor | None
Four = tuple[Maybe, Maybe, Maybe, Maybe]


@op(
    "add_norm(Tensor? x, Tensor? branch, Tensor? keys, Tensor? positions, Tensor? site, float rate, Tensor? gain, "
    "Tensor? shift, float eps, bool rms, ScalarType dtype, bool center) -> (Tensor?, Tensor?, Tensor?, Tensor?)"
)
def add_norm(
    x: Maybe,
    branch: Maybe,
    keys: Maybe,
    positions: Maybe,
    site: Maybe,
    rate: float,
    gain: Maybe,
    shift: Maybe,
    eps: float,
    rms: bool,
    dtype: torch.dtype,
    center: bool,
) -> Four:
    """`stream`, `normed` in `dtype`, and each row's mean and inverse deviation as (batch, rows, 2) in fp32.

    With `center`, which only a GPU takes, also what was normed less each row's mean, in `dtype`. The statistics are
    then of that.
    """
    like = cast(Tensor, branch if x is None else x)
    stream = None if branch is None else torch.empty_like(like)
    if gain is None:
        return stream, None, None, None
    normed, stats = torch.empty_like(like, dtype=dtype), like.new_empty((*like.shape[:-1], 2), dtype=torch.float32)
    return stream, normed, stats, torch.empty_like(normed) if center else None


@op(
    "add_norm_backward(Tensor? grad_stream, Tensor? grad_normed, Tensor? source, Tensor? stats, Tensor? keys, "
    "Tensor? positions, Tensor? site, float rate, Tensor? gain, Tensor? shift, bool rms, ScalarType? x_dtype, "
    "ScalarType? branch_dtype) -> (Tensor?, Tensor?, Tensor?, Tensor?)"
)
def add_norm_backward(
    grad_stream: Maybe,
    grad_normed: Maybe,
    source: Maybe,
    stats: Maybe,
    keys: Maybe,
    positions: Maybe,
    site: Maybe,
    rate: float,
    gain: Maybe,
    shift: Maybe,
    rms: bool,
    x_dtype: torch.dtype | None,
    branch_dtype: torch.dtype | None,
) -> Four:
    """The gradients of `x`, `branch`, `gain` and `shift`. The first two are wanted if they have a dtype.

    `source` is what was normed. It is given, with `grad_normed` and `stats`, exactly when `gain` is.
    """
    like = cast(Tensor, grad_normed if grad_stream is None else grad_stream)
    return (
        None if x_dtype is None else torch.empty_like(like, dtype=x_dtype),
        None if branch_dtype is None else torch.empty_like(like, dtype=branch_dtype),
        None if gain is None else torch.empty_like(gain),
        None if shift is None else torch.empty_like(shift),
    )


def _fields(dropout: DropoutSite | None) -> tuple[Maybe, Maybe, Maybe, float]:
    if dropout is None:
        return None, None, None, 0.0
    return dropout.keys.contiguous(), dropout.positions.contiguous(), dropout.site, dropout.rate


class Add(torch.autograd.Function):
    """`stream` alone."""

    @staticmethod
    def forward(ctx: Any, x: Maybe, branch: Tensor, dropout: DropoutSite | None) -> Maybe:
        keys, positions, site, ctx.rate = _fields(dropout)
        ctx.added, ctx.dtype = x is not None, branch.dtype
        ctx.save_for_backward(keys, positions, site)
        return add_norm(x, branch, keys, positions, site, ctx.rate, None, None, 0.0, False, branch.dtype, False)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Maybe, ...]:
        keys, positions, site = ctx.saved_tensors
        grad_branch: Maybe = (
            grad.to(ctx.dtype)
            if keys is None
            else add_norm_backward(
                grad.contiguous(), None, None, None, keys, positions, site, ctx.rate, None, None, False, None, ctx.dtype
            )[1]
        )
        return grad if ctx.added else None, grad_branch, None


class AddNorm(torch.autograd.Function):
    """`stream` and `normed`. Without a branch the stream is `x` itself, so that the kernel adds its two gradients.

    With `center`, the backward pass keeps in place of an fp32 stream a bf16 copy made after the mean is taken off.
    That is half the memory, and as exact as the normed values that the next matmul keeps.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        branch: Maybe,
        gain: Tensor,
        shift: Maybe,
        dropout: DropoutSite | None,
        eps: float,
        rms: bool,
        dtype: torch.dtype,
        center: bool,
    ) -> tuple[Tensor, Maybe]:
        keys, positions, site, rate = _fields(dropout)
        stream, normed, stats, centered = add_norm(
            x, branch, keys, positions, site, rate, gain, shift, eps, rms, dtype, center
        )
        source = centered if center else x if stream is None else stream
        ctx.rate, ctx.rms, ctx.x_dtype, ctx.branch_dtype = rate, rms, x.dtype, None if branch is None else branch.dtype
        ctx.save_for_backward(source, stats, keys, positions, site, gain, shift)
        return x.view_as(x) if stream is None else stream, normed

    @staticmethod
    def backward(ctx: Any, grad_stream: Tensor, grad_normed: Tensor) -> tuple[Maybe, ...]:
        source, stats, keys, positions, site, gain, shift = ctx.saved_tensors
        grad_stream, grad_normed = grad_stream.contiguous(), grad_normed.contiguous()
        grads = add_norm_backward(
            grad_stream,
            grad_normed,
            source,
            stats,
            keys,
            positions,
            site,
            ctx.rate,
            gain,
            shift,
            ctx.rms,
            ctx.x_dtype,
            ctx.branch_dtype,
        )
        return *grads, None, None, None, None, None


class Normalize(torch.autograd.Function):
    """`normed` alone."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, shift: Maybe, eps: float, rms: bool) -> Maybe:
        _, normed, stats, _ = add_norm(x, None, None, None, None, 0.0, gain, shift, eps, rms, x.dtype, False)
        ctx.rms = rms
        ctx.save_for_backward(x, stats, gain, shift)
        return normed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Maybe, ...]:
        x, stats, gain, shift = ctx.saved_tensors
        grad_x, _, grad_gain, grad_shift = add_norm_backward(
            None, grad.contiguous(), x, stats, None, None, None, 0.0, gain, shift, ctx.rms, x.dtype, None
        )
        return grad_x, grad_gain, grad_shift, None, None
