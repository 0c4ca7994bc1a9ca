"""Context parallelism: attention over a sample whose tokens `own_tokens` has dealt to several ranks."""

from collections.abc import Iterator
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from turnout.api import AttentionBackend, Mask, on_host, to_device, widen
from turnout_plugins.mesh.exchange import Exchange


class ContextParallelAttention(AttentionBackend):
    """Attends to one rank's keys at a time with another back end, and merges the results by their logsumexps.

    Of the mask it reads the window, and `starts`, which are positions in the whole sample.
    """

    takes_windows = True

    def __init__(self, backend: AttentionBackend, exchange: Exchange) -> None:
        self.name, self._backend, self._exchange = backend.name, backend, exchange
        self.used = False
        self._starts = WeakIdKeyDictionary()
        self._handle = next(_handles)
        _live[self._handle] = self

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> Tensor:
        out: Tensor = _attend(query, key, value, mask.starts, mask.window, self._handle)[0]
        return out

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
        self.used, (batch, queries, heads, _) = True, query.shape
        out = query.new_zeros(query.shape, dtype=torch.promote_types(query.dtype, torch.float32))
        lse = out.new_full((batch, heads, queries), -torch.inf)
        # A query first meets the piece in which it sees itself, so from then on its `lse` is finite.
        for source, held in self._exchange.visit(torch.stack([key, value])):
            for rows, columns, piece_mask in self._pieces(source, query, mask):
                part, part_lse = self._backend.forward(
                    query[:, rows], held[0, :, columns], held[1, :, columns], piece_mask
                )
                out[:, rows].lerp_(widen(part), (part_lse - lse[..., rows]).sigmoid().mT[..., None])
                lse[..., rows] = lse[..., rows].logaddexp(part_lse)
        return out.to(query.dtype), lse

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, mask: Mask
    ) -> tuple[Tensor, Tensor, Tensor]:
        query_grad = query.new_zeros(query.shape, dtype=lse.dtype)

        def shares() -> Iterator[tuple[int, Tensor]]:
            for source, held in self._exchange.visit(torch.stack([key, value])):
                share = torch.zeros_like(held)
                for rows, columns, piece_mask in self._pieces(source, query, mask):
                    inputs = query[:, rows], held[0, :, columns], held[1, :, columns]
                    results = out[:, rows], lse[..., rows].contiguous()
                    to_query, to_key, to_value = self._backend.backward(grad[:, rows], *inputs, *results, piece_mask)
                    query_grad[:, rows] += to_query
                    share[0, :, columns] += to_key
                    share[1, :, columns] += to_value
                yield source, share

        key_grad, value_grad = self._exchange.send_home(shares())
        return query_grad.to(query.dtype), key_grad.to(key.dtype, copy=True), value_grad.to(value.dtype, copy=True)

    def _pieces(self, source: int, query: Tensor, mask: Mask) -> Iterator[tuple[slice, slice, Mask]]:
        """Some queries, some of a rank's keys that they look at, and their mask.

        A rank holds an early chunk and a late one. An earlier rank's early chunk comes before both of these, and
        its late one after both. A later rank's two chunks lie between them. So all ranks are equally much work.
        """
        rank, chunk = self._exchange.rank, query.shape[1] // 2
        if mask.window is None:
            rows, keys = slice(chunk if source > rank else 0, None), chunk if source < rank else 2 * chunk
            starts = None if mask.starts is None else self._starts_among(mask.starts, rows, self._chunks(source))
            yield rows, slice(keys), Mask(0 if source == rank else keys, starts)
            return
        # A window measures true distances, so each pair of chunks within its reach is a piece. The nearest come first.
        halves = slice(0, chunk), slice(chunk, None)
        for rows, own in zip(halves, self._chunks(rank), strict=True):
            for columns, other in reversed(list(zip(halves, self._chunks(source), strict=True))):
                if 0 <= (offset := (own - other) * chunk) < mask.window + chunk - 1:
                    starts = None if mask.starts is None else self._starts_among(mask.starts, rows, (other,))
                    yield rows, columns, self._backend.serve(Mask(offset, starts, mask.window), query[:, rows])

    def _chunks(self, rank: int) -> tuple[int, int]:
        return rank, 2 * self._exchange.size - 1 - rank

    def _starts_among(self, starts: Tensor, rows: slice, chunks: tuple[int, ...]) -> Tensor:
        """Where these queries' documents start among the keys of some chunks: the number of those keys before them.

        All layers get the same tensor, so that what a back end derives from it is derived once for a batch.
        """
        known: dict[object, Tensor] = self._starts.setdefault(starts, {})
        if (key := (rows.start, rows.stop, chunks)) not in known:
            size, own = starts.shape[1] // 2, on_host(starts)[:, rows]
            counts = torch.stack([(own - index * size).clamp(0, size) for index in chunks]).sum(0)
            known[key] = to_device(counts, starts.device)
        return known[key]


# As custom operators the transfers stay out of the compiler's sight, and a block remains one graph. An operator's
# arguments cannot be objects, so it gets a handle.
_handles = count()
_live: WeakValueDictionary[int, ContextParallelAttention] = WeakValueDictionary()


@torch.library.custom_op("turnout::context_parallel_attention", mutates_args=())
def _attend(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor | None, window: int | None, handle: int
) -> tuple[Tensor, Tensor]:
    return _live[handle].forward(query, key, value, Mask(0, starts, window))


@torch.library.custom_op("turnout::context_parallel_attention_backward", mutates_args=())
def _attend_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    starts: Tensor | None,
    window: int | None,
    handle: int,
) -> tuple[Tensor, Tensor, Tensor]:
    return _live[handle].backward(grad, query, key, value, out, lse, Mask(0, starts, window))


@_attend.register_fake
def _outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, queries, heads, _width = query.shape
    return query.new_empty(query.shape), query.new_empty((batch, heads, queries), dtype=torch.float32)


@_attend_backward.register_fake
def _gradients(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in (query, key, value))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, value, starts, ctx.window, ctx.handle = inputs
    ctx.save_for_backward(query, key, value, *output, starts)


def _differentiate(ctx: Any, grad: Tensor, _lse_grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_attend_backward(grad, *ctx.saved_tensors, ctx.window, ctx.handle), None, None, None


_attend.register_autograd(_differentiate, setup_context=_save)
