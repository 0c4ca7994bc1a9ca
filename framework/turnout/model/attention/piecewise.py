"""A whole attention back end from a kernel that knows only causal and unmasked attention."""

from abc import abstractmethod
from functools import reduce
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from turnout.contracts.attention import AttentionBackend
from turnout.contracts.batch import Mask
from turnout.model.attention.cutting import cut
from turnout.model.attention.pieces import Piece

Gradients = tuple[Tensor, Tensor, Tensor]

_GPU_HEAD_MULTIPLE = 8
"""GPU kernels read heads in 16-byte words. Zeros added to a head change no score."""

_backends: dict[str, type["PiecewiseAttention"]] = {}


class PiecewiseAttention(AttentionBackend):
    """Serves every `Mask`, piece by piece. A subclass computes one piece, and has no state.

    How a mask is cut depends on its values, so compiled code sees each pass as one opaque operator.
    """

    takes_windows = True
    _key: ClassVar[str]

    def __init_subclass__(cls) -> None:
        cls._key = f"{cls.__module__}.{cls.__qualname__}"
        _backends[cls._key] = cls

    def slides(self, query: Tensor, key: Tensor) -> bool:
        """Whether it applies `Piece.window` to these inputs itself, which is faster than getting more pieces."""
        return False

    @abstractmethod
    def forward_piece(
        self, query: Tensor, key: Tensor, value: Tensor, piece: Piece, scale: float
    ) -> tuple[Tensor, Tensor]:
        """`forward` for a piece's own tokens, with the scores multiplied by `scale`."""

    @abstractmethod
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
    ) -> Gradients:
        """`backward` for a piece's own tokens. `grad`, `out` and `lse` are contiguous."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            out, lse = torch.ops.turnout_core.attention(
                self._key, query, key, value, mask.offset, mask.starts, mask.window
            )
        return out, lse

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, mask: Mask
    ) -> Gradients:
        with torch.no_grad():
            grads: Gradients = torch.ops.turnout_core.attention_backward(
                self._key, grad, query, key, value, out, lse, mask.offset, mask.starts, mask.window
            )
        return grads


def repeat_heads(query: Tensor, *shared: Tensor) -> list[Tensor]:
    """Keys or values with each head repeated, for kernels that want one for each query head."""
    return [x[:, :, :, None].expand(-1, -1, -1, query.shape[2] // x.shape[2], -1).flatten(2, 3) for x in shared]


def sum_heads(grad: Tensor, shared: Tensor) -> Tensor:
    """The gradient of `shared` from that of its repeated heads."""
    return grad if grad.shape == shared.shape else grad.unflatten(2, (shared.shape[2], -1)).sum(3)


def _forward(
    backend: str, query: Tensor, key: Tensor, value: Tensor, offset: int, starts: Tensor | None, window: int | None
) -> tuple[Tensor, Tensor]:
    batch, queries, _, head_dim = query.shape
    outs, lses = [], []
    for piece in (pieces := _cut(backend, Mask(offset, starts, window), query, key)):
        k, v = (_aligned(piece.keys.take(x)) for x in (key, value))
        out, lse = _backends[backend]().forward_piece(_aligned(piece.queries.take(query)), k, v, piece, head_dim**-0.5)
        outs.append(piece.queries.spread(out[..., :head_dim], batch, queries))
        if len(pieces) == 1 and lse.shape[0] * lse.shape[2] == batch * queries:
            return outs[0].contiguous(), piece.queries.spread(lse.mT, batch, queries).mT.contiguous()
        # Queries outside the piece get the logarithm of 0.
        seen = piece.queries.spread(lse.new_ones(len(lse), lse.shape[2], 1), batch, queries)
        lses.append((piece.queries.spread(lse.mT, batch, queries) + seen.log()).mT)
    if not outs:
        out, lse = _empty_forward(backend, query)
        return out.zero_(), lse.fill_(-torch.inf)
    total = reduce(torch.logaddexp, lses).contiguous()
    if window is not None:
        outs = [out * (lse - total).exp().nan_to_num().mT[..., None] for out, lse in zip(outs, lses, strict=True)]
    return _total(outs, query).to(query.dtype), total


def _cut(backend: str, mask: Mask, query: Tensor, key: Tensor) -> list[Piece]:
    slides = mask.window is not None and _backends[backend]().slides(query, key)
    return cut(mask, query, key.shape[1], slides=slides)


def _backward(
    backend: str,
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    offset: int,
    starts: Tensor | None,
    window: int | None,
) -> Gradients:
    batch, queries, _, head_dim = query.shape
    keys = key.shape[1]
    for_query, for_key, for_value = [], [], []
    for piece in _cut(backend, Mask(offset, starts, window), query, key):
        g, q, o = (_aligned(piece.queries.take(x)) for x in (grad, query, out))
        k, v = (_aligned(piece.keys.take(x)) for x in (key, value))
        own_lse = piece.queries.take(lse.mT).mT.contiguous()
        dq, dk, dv = _backends[backend]().backward_piece(
            g.contiguous(), q, k, v, o.contiguous(), own_lse, piece, head_dim**-0.5
        )
        for_query.append(piece.queries.spread(dq[..., :head_dim], batch, queries))
        for_key.append(piece.keys.spread(dk[..., :head_dim], batch, keys))
        for_value.append(piece.keys.spread(dv[..., :head_dim], batch, keys))
    return _total(for_query, query), _total(for_key, key), _total(for_value, value)


def _aligned(x: Tensor) -> Tensor:
    padding = -x.shape[-1] % _GPU_HEAD_MULTIPLE
    return F.pad(x, (0, padding)) if padding and x.is_cuda else x


def _total(parts: list[Tensor], like: Tensor) -> Tensor:
    return reduce(torch.add, parts).contiguous() if parts else like.new_zeros(like.shape)


def _empty_forward(backend: str, query: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    batch, queries, heads, _head_dim = query.shape
    wide = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(query.shape), query.new_empty((batch, heads, queries), dtype=wide)


def _empty_backward(backend: str, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: object) -> Gradients:
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


# `torch.library.custom_op` would be shorter, but its first call imports the whole compiler.
_library = torch.library.Library("turnout_core", "DEF")
for _name, _function, _fake in (
    ("attention", _forward, _empty_forward),
    ("attention_backward", _backward, _empty_backward),
):
    _library.define(torch.library.infer_schema(_function, mutates_args=(), op_name=_name))
    _library.impl(_name, _function, "CompositeExplicitAutograd")
    _library.impl(_name, _fake, "Meta")
