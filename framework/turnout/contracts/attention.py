"""Attention: the back end that computes it, and the function that a block is given."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from turnout.contracts.batch import Context, Mask


def unpack(qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values from a packed projection, (batch, length, kv_heads, group + 2, head_dim).

    Each key and value head follows the queries that share it, so that a cut between any two groups
    gives a smaller projection of the same layout.
    """
    query, key, value = qkv.split([qkv.shape[3] - 2, 1, 1], dim=3)
    return query.flatten(2, 3), key.squeeze(3), value.squeeze(3)


class AttentionBackend(ABC):
    """Softmax attention scaled by `head_dim ** -0.5`.

    Queries and outputs are (batch, queries, heads, head_dim). Keys and values are (batch, keys, kv_heads,
    head_dim), and query head `h` uses key head `h // (heads // kv_heads)`. Only the last axis need be dense.
    """

    name: str
    takes_windows = False
    """Whether it reads `Mask.window`. If not, it gets each window as part of `Mask.starts`."""

    def serve(self, mask: Mask, query: Tensor) -> Mask:
        """A mask in the form that this back end reads."""
        return mask if self.takes_windows else mask.without_window(query)

    @abstractmethod
    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
        """The output and its (batch, heads, queries) fp32 logsumexp, outside autograd.

        A query that sees no key has output 0 and logsumexp -inf.
        """

    @abstractmethod
    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, mask: Mask
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of the queries, keys and values.

        `out` and `lse` may cover more keys than these, and the result is then these keys' share.
        """

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> Tensor:
        """The output, with a gradient."""
        out: Tensor = _Attend.apply(self, query, key, value, mask)
        return out

    def attend_packed(self, qkv: Tensor, mask: Mask) -> Tensor:
        """`attend` on a packed projection, which a kernel can read, and give a gradient for, in one piece."""
        return self.attend(*unpack(qkv), mask)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: AttentionBackend, query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> Tensor:
        out, lse = backend.forward(query, key, value, mask)
        ctx.backend, ctx.mask = backend, mask
        ctx.save_for_backward(query, key, value, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.backend.backward(grad, *ctx.saved_tensors, ctx.mask), None


@dataclass(frozen=True)
class Attention:
    """One layer's attention. Through it a block gets masks, windows, context parallelism and the generation cache."""

    backend: AttentionBackend
    layer: int
    window: int | None = None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
        """(batch, length, heads, head_dim) queries, and keys and values with `kv_heads`, to the queries' shape."""
        query, key, value = (part.to(context.dtype) for part in (query, key, value))
        mask = self._mask(context)
        if context.cache is not None:
            key, value, mask = context.cache.extend(self.layer, key, value, mask)
        return self.backend.attend(query, key, value, self.backend.serve(mask, query))

    def packed(self, qkv: Tensor, context: Context) -> Tensor:
        """The same for a projection in the layout that `unpack` reads."""
        if context.cache is not None:
            return self(*unpack(qkv), context)
        return self.backend.attend_packed(qkv.to(context.dtype), self.backend.serve(self._mask(context), qkv))

    def _mask(self, context: Context) -> Mask:
        return context.mask if self.window is None else replace(context.mask, window=self.window)
