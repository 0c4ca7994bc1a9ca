"""Attention through the two passes of xformers' `memory_efficient_attention`."""

from importlib import import_module
from itertools import accumulate
from typing import Any

from torch import Tensor

from turnout.api import Device, Piece, PiecewiseAttention, UserError, repeat_heads, sum_heads

_REMEDY = "or set block.attention=auto"


def require_xformers(device: Device) -> None:
    """Say why xformers cannot run, if it cannot."""
    if device.type != "cuda":
        raise UserError(f"block.attention: xformers has kernels only for GPUs. Train on one, {_REMEDY}.")
    try:
        _fmha()
        # It imports even if its compiled library does not load, and then has no kernel to offer.
        if failure := import_module("xformers._cpp_lib")._cpp_library_load_exception:
            raise ImportError(failure.__cause__ or "it was installed without its compiled library")
    except (ImportError, OSError) as error:
        raise UserError(
            f"block.attention: xformers' attention cannot be loaded ({error}). "
            f"Install Turnout with its `xformers` extra, in a build for the CUDA version of your PyTorch, {_REMEDY}."
        ) from error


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
        f"Change what those name, {_REMEDY}."
    )
