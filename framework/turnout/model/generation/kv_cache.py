"""The key-value cache, and attention for a single new token."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from turnout.contracts.attention import AttentionBackend
from turnout.contracts.batch import Mask


class KeyValues:
    """Room for the keys and values of one sequence. A layer gets its share when it first writes, in its own shape."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def of_layer(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Two (1, capacity, heads, head_dim) tensors, in which each head's tokens lie together, as they are read."""
        if layer not in self._layers:
            keys, values = (x.new_zeros(1, x.shape[2], self.capacity, x.shape[3]).transpose(1, 2) for x in (key, value))
            self._layers[layer] = keys, values
        return self._layers[layer]


@dataclass(frozen=True)
class CacheView:
    """The `Cache` of one forward pass: where its tokens go, and how much of the room its attention gets."""

    store: KeyValues
    positions: Tensor
    """(new,)"""
    visible: int

    def extend(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.store.of_layer(layer, key, value)
        keys.index_copy_(1, self.positions, key)
        values.index_copy_(1, self.positions, value)
        return keys.narrow(1, 0, self.visible), values.narrow(1, 0, self.visible)


@dataclass(frozen=True)
class OneQuery(Mask):
    """The mask of one token that follows all the others."""

    bias: Tensor | None = None
    """(1, 1, 1, keys), -inf for room that is still unwritten, where the keys include some."""


class DecodingAttention(AttentionBackend):
    """A back end with a short cut for `OneQuery`, where training's kernels spend longer preparing than computing."""

    def __init__(self, backend: AttentionBackend) -> None:
        self.name, self._backend = backend.name, backend

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
        return self._backend.forward(query, key, value, mask)

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, mask: Mask
    ) -> tuple[Tensor, Tensor, Tensor]:
        return self._backend.backward(grad, query, key, value, out, lse, mask)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> Tensor:
        if not isinstance(mask, OneQuery):
            return self._backend.attend(query, key, value, mask)
        # The heads that share a key head go in as that head's queries, so each key is read once and none is repeated.
        grouped = query.reshape(1, key.shape[2], -1, query.shape[3])
        out = F.scaled_dot_product_attention(grouped, key.transpose(1, 2), value.transpose(1, 2), mask.bias)
        return out.reshape(query.shape)
