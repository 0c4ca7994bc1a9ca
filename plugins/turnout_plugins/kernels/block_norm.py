"""`add_norm` as a block uses it, with two savings that an op cannot express.

Without a branch the stream is `x` itself, so that the kernel adds its two gradients and autograd need not.

And the backward pass may keep, in place of an fp32 stream, a bf16 copy made after the mean is taken off. That is
half the memory, and as exact as the normed values that the next product keeps.
"""

from typing import Any

import torch
from torch import Tensor

from turnout_plugins.kernels import norm
from turnout_plugins.kernels.op import op

Maybe = Tensor | None


@op(
    "add_norm_centered(Tensor x, Tensor? branch, Tensor? bias, Tensor? keys, Tensor? positions, Tensor? site, "
    "float rate, Tensor gain, Tensor? shift, float eps, bool rms, ScalarType dtype) "
    "-> (Tensor?, Tensor, Tensor, Tensor)"
)
def add_norm_centered(x: Tensor, branch: Maybe, *others: Any) -> tuple[Maybe, Tensor, Tensor, Tensor]:
    """The outputs of `add_norm`, and what it normed less each row's mean, in `dtype`. The statistics are of that."""
    normed, stats = torch.empty_like(x, dtype=others[-1]), x.new_empty((*x.shape[:-1], 2), dtype=torch.float32)
    return None if branch is None else torch.empty_like(x), normed, stats, torch.empty_like(normed)


class _BlockNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, centered: bool, *arguments: Any) -> tuple[Tensor, Tensor]:
        x, branch, bias, keys, positions, site, ctx.rate, gain, shift, _, ctx.rms, dtype = arguments
        if centered and (x.dtype, dtype) == (torch.float32, torch.bfloat16):
            stream, normed, stats, source = add_norm_centered(*arguments)
        else:
            stream, normed, stats = norm.add_norm(*arguments)
            source = x if stream is None else stream
        ctx.dtypes = x.dtype, None if branch is None else branch.dtype
        ctx.save_for_backward(source, stats, bias, keys, positions, site, gain, shift)
        return x.view_as(x) if stream is None else stream, normed

    @staticmethod
    def backward(ctx: Any, grad_stream: Tensor, grad_normed: Tensor) -> tuple[Maybe, ...]:
        *saved, gain, shift = ctx.saved_tensors
        x, branch, bias, gain, shift = norm.add_norm_backward(
            grad_stream.contiguous(), grad_normed.contiguous(), *saved, ctx.rate, gain, shift, ctx.rms, *ctx.dtypes
        )
        return None, x, branch, bias, None, None, None, None, gain, shift, None, None, None


def add_norm(centered: bool, *arguments: Any) -> Any:
    """The arguments and results of `norm.add_norm`, after whether the device has `add_norm_centered`."""
    gain = arguments[7]
    if gain is None or not torch.is_grad_enabled():
        return norm.add_norm(*arguments)
    return *_BlockNorm.apply(centered, *arguments), None
