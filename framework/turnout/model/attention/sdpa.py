"""PyTorch's fused attention kernels behind one interface, with the logsumexp that its public function hides."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from turnout.base import internals
from turnout.model.attention.pieces import Piece
from turnout.model.attention.piecewise import Gradients, repeat_heads, sum_heads


@dataclass(frozen=True)
class Kernel(ABC):
    """Attention on one piece, with tensors laid out as `AttentionBackend` describes."""

    piece: Piece
    scale: float

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The output and its logsumexp."""

    @abstractmethod
    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> Gradients:
        """The gradients of `q`, `k` and `v`."""

    def _bounds(self, q: Tensor, k: Tensor) -> tuple[Tensor | None, Tensor | None, int, int]:
        """The four arguments with which variable-length kernels are told of the segments."""
        if self.piece.segments is None:
            return None, None, q.shape[1], k.shape[1]
        queries, keys = self.piece.segments
        return queries.bounds, keys.bounds, queries.longest, keys.longest


class Flash(Kernel):
    """FlashAttention: 16-bit inputs, on Ampere and later."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse, *_ = internals.flash_forward(
            *self._unbatched(q, k, v),
            *self._bounds(q, k),
            0.0,
            self.piece.causal,
            False,
            scale=self.scale,
            **self._window,
        )
        return (out[None], lse[None]) if self.piece.segments else (out, lse)

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> Gradients:
        tensors, unused = self._unbatched(grad, q, k, v, out, lse), q.new_empty(2, dtype=torch.uint64)
        dq, dk, dv = internals.flash_backward(
            *tensors, *self._bounds(q, k), 0.0, self.piece.causal, unused, unused, scale=self.scale, **self._window
        )
        return dq.view_as(q), dk.view_as(k), dv.view_as(v)

    @property
    def _window(self) -> dict[str, int]:
        window = self.piece.window
        return {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}

    def _unbatched(self, *tensors: Tensor) -> list[Tensor]:
        return [x[0] if self.piece.segments else x for x in tensors]


class Cutlass(Kernel):
    """Memory-efficient attention: fp32 too, and older GPUs. It wants a key head for each query head."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse, *_ = internals.efficient_forward(
            q, *repeat_heads(q, k, v), None, *self._bounds(q, k), 0.0, self._mask_type, True, scale=self.scale
        )
        return out, self.piece.queries.unpad(lse)

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> Gradients:
        bounds, unused = self._bounds(q, k), torch.empty((), dtype=torch.int64)
        lse = self.piece.queries.pad(lse)
        dq, dk, dv, _ = internals.efficient_backward(
            grad, q, *repeat_heads(q, k, v), None, out, *bounds, lse, 0.0, unused, unused, self._mask_type, False,
            scale=self.scale,
        )  # fmt: skip
        return dq, sum_heads(dk, k), sum_heads(dv, v)

    @property
    def _mask_type(self) -> int:
        """0 is no mask, and 2 is causal from the bottom right."""
        return 2 if self.piece.causal else 0


class _SquareKernel(Kernel):
    """A kernel that puts heads first, knows no segments, and is causal only with as many keys as queries.

    With more keys, all queries see the surplus at the front, so that part is computed unmasked and merged in.
    """

    @abstractmethod
    def _forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Any:
        """The output and the logsumexp, and maybe more."""

    @abstractmethod
    def _backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool) -> Any:
        """The three gradients."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if self.piece.segments is None:
            return self._forward_segment(q, k, v)
        queries, keys = (side.lengths for side in self.piece.segments)
        results = map(self._forward_segment, q.split(queries, 1), k.split(keys, 1), v.split(keys, 1))
        outs, lses = zip(*results, strict=True)
        return torch.cat(outs, 1), torch.cat(lses, 2)

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> Gradients:
        if self.piece.segments is None:
            return self._backward_segment(grad, q, k, v, out, lse)
        queries, keys = (side.lengths for side in self.piece.segments)
        inputs = grad.split(queries, 1), q.split(queries, 1), k.split(keys, 1), v.split(keys, 1)
        grads = map(self._backward_segment, *inputs, out.split(queries, 1), lse.split(queries, 2))
        dq, dk, dv = (torch.cat(parts, 1) for parts in zip(*grads, strict=True))
        return dq, dk, dv

    def _forward_segment(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        results = [self._forward(q, k[:, :, keys], v[:, :, keys], causal) for keys, causal in self._parts(q, k)]
        (out, lse), *others = ((result[0], result[1].reshape(q.shape[:3])) for result in results)
        for other, other_lse in others:
            share = (other_lse - lse).sigmoid()[..., None]
            out, lse = (out * (1 - share) + other * share).to(out.dtype), lse.logaddexp(other_lse)
        return out.transpose(1, 2), lse

    def _backward_segment(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> Gradients:
        grad, q, k, v, out = (x.transpose(1, 2) for x in (grad, q, k, v, out))
        (dq, dk, dv), *others = (
            self._backward(grad, q, k[:, :, keys], v[:, :, keys], out, lse, causal)
            for keys, causal in self._parts(q, k)
        )
        for other in others:
            dq, dk, dv = dq + other[0], torch.cat([dk, other[1]], 2), torch.cat([dv, other[2]], 2)
        return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)

    def _parts(self, q: Tensor, k: Tensor) -> list[tuple[slice, bool]]:
        surplus = k.shape[2] - q.shape[2]
        if self.piece.causal and surplus:
            return [(slice(surplus), False), (slice(surplus, None), True)]
        return [(slice(None), self.piece.causal)]


class CpuFlash(_SquareKernel):
    """The CPU's tiled kernel, for every floating-point dtype."""

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Any:
        return internals.cpu_flash_forward(q, k, v, 0.0, causal, scale=self.scale)

    def _backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool) -> Any:
        return internals.cpu_flash_backward(grad, q, k, v, out, lse, 0.0, causal, scale=self.scale)


class Cudnn(_SquareKernel):
    """cuDNN's kernels, which use the matrix instructions of Hopper and later. Each new shape builds a plan."""

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Any:
        return internals.cudnn_forward(q, k, v, None, True, 0.0, causal, scale=self.scale)

    def _backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool) -> Any:
        unused = q.new_empty((), dtype=torch.int64)
        return internals.cudnn_backward(
            grad, q, k, v, out, lse[..., None], unused, unused, None, None, None, q.shape[2], k.shape[2], 0.0, causal,
            scale=self.scale,
        )  # fmt: skip


_CUDNN_TILE = 64
"""Lengths that are multiples of this come from training, where a plan is reused. Generation's never repeat."""


def fastest_kernel(q: Tensor, k: Tensor, v: Tensor, piece: Piece) -> type[Kernel]:
    """The kernel that PyTorch ranks first for these inputs on this device, of those that can take them."""
    if not q.is_cuda:
        return CpuFlash
    regular = not (piece.segments or piece.window or q.shape[1] % _CUDNN_TILE or k.shape[1] % _CUDNN_TILE)
    with torch.enable_grad():
        grouped = q.shape[2] != k.shape[2]
        first = internals.fused_sdp_choice(*_as_in_training(q, k, v), enable_gqa=grouped) if regular else None
    return Cudnn if first == SDPBackend.CUDNN_ATTENTION.value else Flash if has_flash(q, k, v) else Cutlass


def has_flash(q: Tensor, k: Tensor, v: Tensor) -> bool:
    with torch.enable_grad():
        inputs = torch.backends.cuda.SDPAParams(*_as_in_training(q, k, v), None, 0.0, False, q.shape[2] != k.shape[2])
        return bool(torch.backends.cuda.can_use_flash_attention(inputs))


def _as_in_training(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The backward kernels take fewer head sizes than the forward ones."""
    q, k, v = (x.transpose(1, 2).detach().requires_grad_() for x in (q, k, v))
    return q, k, v
