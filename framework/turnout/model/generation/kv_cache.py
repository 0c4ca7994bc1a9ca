"""The key-value cache, and attention for a single new token."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from turnout.contracts.attention import AttentionBackend
from turnout.contracts.batch import Mask


class KeyValues:
    """Room for the keys and values of one sequence. A layer gets its share when it first writes, in its own shape."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def of_layer(self, layer: int, key: Tensor, value: Tensor, window: int | None) -> tuple[Tensor, Tensor]:
        """Two (1, slots, heads, head_dim) tensors, in which each head's tokens lie together, as they are read.

        A layer with a window has no more slots than that, and uses them as a ring.
        """
        if layer not in self._layers:
            slots = min(self.capacity, window or self.capacity)
            keys, values = (x.new_zeros(1, x.shape[2], slots, x.shape[3]).transpose(1, 2) for x in (key, value))
            self._layers[layer] = keys, values
        return self._layers[layer]


@dataclass(frozen=True)
class CacheView:
    """The `Cache` of one forward pass: where its tokens go, and how much of the room its attention gets."""

    store: KeyValues
    positions: Tensor
    """(new,)"""
    visible: int

    def extend(self, layer: int, key: Tensor, value: Tensor, mask: Mask) -> tuple[Tensor, Tensor, Mask]:
        keys, values = self.store.of_layer(layer, key, value, mask.window)
        if self.visible <= (slots := keys.shape[1]):
            keys.index_copy_(1, self.positions, key)
            values.index_copy_(1, self.positions, value)
            return keys.narrow(1, 0, self.visible), values.narrow(1, 0, self.visible), mask
        seen: tuple[Tensor, Tensor, Mask]
        if isinstance(mask, OneQuery):
            # The ring will hold just what this token sees, in an order that does not matter.
            seen = keys, values, OneQuery(bias=None if mask.bias is None else mask.bias[..., :slots])
        else:
            earlier = torch.arange(max(0, mask.offset - slots), mask.offset, device=key.device) % slots
            joined = torch.cat([keys[:, earlier], key], dim=1), torch.cat([values[:, earlier], value], dim=1)
            seen = *joined, Mask(len(earlier), window=slots)
        places = self.positions[-slots:] % slots
        keys.index_copy_(1, places, key[:, -slots:])
        values.index_copy_(1, places, value[:, -slots:])
        return seen


@dataclass(frozen=True)
class OneQuery(Mask):
    """The mask of one token that follows all the others."""

    bias: Tensor | None = None
    """(batch, 1, 1, keys), -inf for room that is still unwritten, where the keys include some."""


@dataclass(frozen=True, kw_only=True)
class DenseMask(Mask):
    """Any mask for one row of tokens, written out."""

    bias: Tensor
    """(queries, keys): 0 where a query sees a key, and else -inf."""


class DecodingAttention(AttentionBackend):
    """A back end with a short cut for `OneQuery`, where training's kernels spend longer preparing than computing.

    It takes a `DenseMask` too.
    """

    takes_windows = True

    def __init__(self, backend: AttentionBackend) -> None:
        self.name, self._backend = backend.name, backend

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
        return self._backend.forward(query, key, value, self._backend.serve(mask, query))

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, mask: Mask
    ) -> tuple[Tensor, Tensor, Tensor]:
        return self._backend.backward(grad, query, key, value, out, lse, self._backend.serve(mask, query))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> Tensor:
        if isinstance(mask, DenseMask):
            # The key heads go in as a batch, whose heads are the queries that share each.
            grouped = query[0].unflatten(1, (key.shape[2], -1)).permute(1, 2, 0, 3)
            key, value = (x.permute(2, 0, 1, 3).expand(-1, grouped.shape[1], -1, -1) for x in (key, value))
            out = F.scaled_dot_product_attention(grouped, key, value, mask.bias)
            return out.permute(2, 0, 1, 3).reshape(query.shape)
        if not isinstance(mask, OneQuery):
            return self._backend.attend(query, key, value, self._backend.serve(mask, query))
        # The heads that share a key head go in as that head's queries, so each key is read once and none is repeated.
        grouped = query.reshape(query.shape[0], key.shape[2], -1, query.shape[3])
        out = F.scaled_dot_product_attention(grouped, key.transpose(1, 2), value.transpose(1, 2), mask.bias)
        return out.reshape(query.shape)
