"""Attention through the two passes of xformers' `memory_efficient_attention`."""

from importlib import import_module
from itertools import accumulate
from typing import Any, Self

from torch import Tensor

from turnout.api import (
    AttentionBackend,
    Device,
    Kernels,
    Piece,
    PiecewiseAttention,
    Precision,
    Unavailable,
    UserError,
    repeat_heads,
    sum_heads,
)


def _fmha() -> Any:
    return import_module("xformers.ops.fmha")


def attention_bias(piece: Piece) -> Any:
    """A piece's mask in xformers' terms, none of which is stored densely."""
    biases = _fmha().attn_bias
    if piece.segments is None:
        return biases.LowerTriangularFromBottomRightMask() if piece.causal else None
    # `from_seqlens` would copy the bounds to the GPU again in every layer, and wait for it.
    queries, keys = (
        biases._SeqLenInfo(side.bounds, side.longest, min(side.lengths), [0, *accumulate(side.lengths)])
        for side in piece.segments
    )
    kind = biases.BlockDiagonalCausalFromBottomRightMask if piece.causal else biases.BlockDiagonalMask
    return kind(queries, keys)


class Xformers(Kernels):
    """Attention by xformers, which needs that package and a GPU. All else is plain PyTorch."""

    def resolve(self, device: Device, precision: Precision) -> Self:
        if device.type != "cuda":
            raise Unavailable("xformers has kernels only for GPUs")
        try:
            _fmha()
            # It imports even if its compiled library does not load, and then has no kernel to offer.
            if failure := import_module("xformers._cpp_lib")._cpp_library_load_exception:
                raise ImportError(failure.__cause__ or "it was installed without its compiled library")
        except (ImportError, OSError) as error:
            raise Unavailable(
                f"xformers' attention cannot be loaded ({error}). It comes with Turnout's `xformers` extra, "
                "and must be built for the CUDA version of your PyTorch"
            ) from error
        return self

    def attention_backend(self) -> AttentionBackend:
        return XformersAttention()


class XformersAttention(PiecewiseAttention):
    name = "xformers"

    def forward_piece(
        self, query: Tensor, key: Tensor, value: Tensor, piece: Piece, scale: float
    ) -> tuple[Tensor, Tensor]:
        inputs = query, *repeat_heads(query, key, value), attention_bias(piece)
        operator = _operators(*inputs).FwOp
        out, lse = _fmha().memory_efficient_attention_forward_requires_grad(*inputs, scale=scale, op=operator)
        return out, lse if operator.VARLEN_LSE_PACKED else piece.queries.unpad(lse)

    def backward_piece(
        self,
        grad: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor,
        lse: Tensor,
        piece: Piece,
        scale: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        inputs = query, *repeat_heads(query, key, value), attention_bias(piece)
        operator = _operators(*inputs).BwOp
        lse = lse if operator.VARLEN_LSE_PACKED else piece.queries.pad(lse)
        dq, dk, dv = _fmha().memory_efficient_attention_backward(grad, out, lse, *inputs, scale=scale, op=operator)
        return dq, sum_heads(dk, key), sum_heads(dv, value)


def _operators(*inputs: Any) -> Any:
    """The first family of kernels that takes these inputs in both passes. Each lays out its logsumexp its own way."""
    fmha, reasons = _fmha(), []
    described = fmha.Inputs(*inputs)
    for family in (fmha.flash3, fmha.flash, fmha.cutlass):
        against = [*family.FwOp.not_supported_reasons(described), *family.BwOp.not_supported_reasons(described)]
        if family.FwOp.is_available() and not against:
            return family
        reasons.append(f"{family.FwOp.NAME}: {against[0] if against else 'not built'}")
    raise UserError(
        f"block.attention: xformers has no kernel for this model on this GPU ({'; '.join(reasons)}). "
        "Change what those name, or set block.attention=auto."
    )
