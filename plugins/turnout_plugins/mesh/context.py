"""Context parallelism: attention over a sample whose tokens `own_tokens` has dealt to several ranks."""

from collections.abc import Iterator
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from turnout.api import AttentionBackend, Mask, widen
from turnout_plugins.mesh.exchange import Exchange


class ContextParallelAttention(AttentionBackend):
    """Attends to one rank's keys at a time with another back end, and merges the results by their logsumexps.

    Of the mask it reads only `starts`, which are positions in the whole sample.
    """

    def __init__(self, backend: AttentionBackend, exchange: Exchange) -> None:
        self.name, self._backend, self._exchange = backend.name, backend, exchange
        self.used = False
        self._starts = WeakIdKeyDictionary()
        self._handle = next(_handles)
        _live[self._handle] = self

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> Tensor:
        out: Tensor = _attend(query, key, value, mask.starts, self._handle)[0]
        return out

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
        self.used, pieces = True, self._pieces(key, value, mask)
        _, _, seen, local_mask = next(pieces)
        out, lse = self._backend.forward(query, seen[0], seen[1], local_mask)
        out, lse = widen(out).contiguous(), lse.contiguous()
        # Every query has now seen itself, so `lse` is finite, and a piece in which it sees nothing gets weight 0.
        for _, rows, seen, piece_mask in pieces:
            part, part_lse = self._backend.forward(query[:, rows], seen[0], seen[1], piece_mask)
            weight = (part_lse - lse[..., rows]).sigmoid()
            out[:, rows].lerp_(widen(part), weight.mT[..., None])
            lse[..., rows] = lse[..., rows].logaddexp(part_lse)
        return out.to(query.dtype), lse

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, mask: Mask
    ) -> tuple[Tensor, Tensor, Tensor]:
        query_grad = query.new_zeros(query.shape, dtype=lse.dtype)

        def shares() -> Iterator[tuple[int, Tensor]]:
            for source, rows, seen, piece_mask in self._pieces(key, value, mask):
                to_query, to_key, to_value = self._backend.backward(
                    grad[:, rows],
                    query[:, rows],
                    seen[0],
                    seen[1],
                    out[:, rows],
                    lse[..., rows].contiguous(),
                    piece_mask,
                )
                query_grad[:, rows] += to_query
                share, keys = key.new_zeros((2, *key.shape)), seen.shape[2]
                share[0, :, :keys], share[1, :, :keys] = to_key, to_value
                yield source, share

        key_grad, value_grad = self._exchange.send_home(shares())
        return query_grad.to(query.dtype), key_grad.to(key.dtype, copy=True), value_grad.to(value.dtype, copy=True)

    def _pieces(self, key: Tensor, value: Tensor, mask: Mask) -> Iterator[tuple[int, slice, Tensor, Mask]]:
        """For each rank, this one first: the queries that look at its keys, those keys and values, and their mask.

        A rank holds an early chunk and a late one. An earlier rank's early chunk comes before both of these, and
        its late one after both. A later rank's two chunks lie between them. So all pieces are equally much work.
        """
        rank, chunk = self._exchange.rank, key.shape[1] // 2
        for source, held in self._exchange.visit(torch.stack([key, value])):
            rows = slice(chunk if source > rank else 0, None)
            seen = held[:, :, :chunk] if source < rank else held
            starts = None if mask.starts is None else self._starts_among(source, mask.starts, rows)
            yield source, rows, seen, Mask(0 if source == rank else seen.shape[2], starts)

    def _starts_among(self, source: int, starts: Tensor, rows: slice) -> Tensor:
        """Where these queries' documents start among one rank's keys: the number of those keys before them.

        All layers get the same tensor, so that what a back end derives from it is derived once for a batch.
        """
        known: dict[int, Tensor] = self._starts.setdefault(starts, {})
        if source not in known:
            chunk, mirror = starts.shape[1] // 2, 2 * self._exchange.size - 1 - source
            early, late = ((starts[:, rows] - index * chunk).clamp(0, chunk) for index in (source, mirror))
            known[source] = early + late
        return known[source]


# As custom operators the transfers stay out of the compiler's sight, and a block remains one graph. An operator's
# arguments cannot be objects, so it gets a handle.
_handles = count()
_live: WeakValueDictionary[int, ContextParallelAttention] = WeakValueDictionary()


@torch.library.custom_op("turnout::context_parallel_attention", mutates_args=())
def _attend(query: Tensor, key: Tensor, value: Tensor, starts: Tensor | None, handle: int) -> tuple[Tensor, Tensor]:
    return _live[handle].forward(query, key, value, Mask(starts=starts))


@torch.library.custom_op("turnout::context_parallel_attention_backward", mutates_args=())
def _attend_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    starts: Tensor | None,
    handle: int,
) -> tuple[Tensor, Tensor, Tensor]:
    return _live[handle].backward(grad, query, key, value, out, lse, Mask(starts=starts))


@_attend.register_fake
def _outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, queries, heads, _width = query.shape
    return query.new_empty(query.shape), query.new_empty((batch, heads, queries), dtype=torch.float32)


@_attend_backward.register_fake
def _gradients(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in (query, key, value))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, value, starts, ctx.handle = inputs
    ctx.save_for_backward(query, key, value, *output, starts)


def _differentiate(ctx: Any, grad: Tensor, _lse_grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_attend_backward(grad, *ctx.saved_tensors, ctx.handle), None, None


_attend.register_autograd(_differentiate, setup_context=_save)
