"""Cutting a mask into pieces that are causal or unmasked, with nothing written out densely."""

from dataclasses import replace
from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from turnout.base import internals
from turnout.base.transfer import on_host
from turnout.contracts.batch import Mask
from turnout.model.attention.pieces import Piece, Segments, TokenRange

Bounds = NDArray[np.int64]

_known: WeakKeyDictionary[torch.UntypedStorage, dict[tuple[object, ...], list[Piece]]] = WeakKeyDictionary()
"""The pieces for each batch's document starts, which all layers share."""
_captured: list[list[Piece]] = []
"""Pieces whose memory a CUDA graph reads, and which must therefore outlive their place in the cache."""


def cut(mask: Mask, query: Tensor, keys: int, *, slides: bool = False) -> list[Piece]:
    """Pieces that hold each pair of a query and a key that it sees once. Only a window puts a query in two.

    `slides` says that the kernel can apply a window to a causal piece itself.
    """
    (batch, queries), offset, window = query.shape[:2], mask.offset, mask.window
    if window is not None and offset + queries <= window:
        window = None
    if window is not None and slides and offset + queries <= keys:
        return [replace(piece, window=window) for piece in cut(replace(mask, window=None), query, keys)]
    if (starts := mask.starts) is None:
        if window is None:
            return _ranges(offset, queries, keys)
        pieces = _window(batch, queries, keys, offset, window, query.device)
        if query.is_cuda and torch.cuda.is_current_stream_capturing():
            _captured.append(pieces)
        return pieces
    version = None if starts.is_inference() else internals.tensor_version(starts)
    key = (starts.storage_offset(), starts.shape, starts.stride(), version, offset, keys, window)
    known = _known.setdefault(starts.untyped_storage(), {})
    if key not in known:
        known[key] = _segments(on_host(starts).numpy().clip(min=0), keys, offset, window, starts.device)
    return known[key]


def _ranges(offset: int, queries: int, keys: int) -> list[Piece]:
    first = min(max(-offset, 0), queries)
    edge = min(max(keys - offset, first), queries)
    # Up to the edge each query sees one more key than the last. Beyond it the keys have run out.
    return [
        Piece(TokenRange(start, stop), TokenRange(0, min(offset + stop, keys)), causal and stop - start > 1)
        for start, stop, causal in ((first, edge, True), (edge, queries, False))
        if keys and start < stop
    ]


@lru_cache(maxsize=32)
def _window(batch: int, queries: int, keys: int, offset: int, window: int, device: torch.device) -> list[Piece]:
    return _segments(np.zeros((batch, queries), np.int64), keys, offset, window, device)


def _segments(starts: Bounds, keys: int, offset: int, window: int | None, device: torch.device) -> list[Piece]:
    """A window is cut at the one multiple of its size that it holds. From there on it is causal. The keys before that
    grow fewer from query to query, which is causal too when both are taken backwards."""
    reach = offset + np.arange(starts.shape[1]) + 1
    stops = np.broadcast_to(np.minimum(reach, keys), starts.shape)
    edge = reach - window if window else np.zeros_like(reach)
    pivot = -(-edge // window) * window if window else edge
    later, earlier, before = np.maximum(starts, pivot), np.maximum(starts, edge), np.minimum(stops, pivot)
    pieces = (
        _piece(later, stops, reach <= keys, keys, device, causal=True),
        _piece(later, stops, reach > keys, keys, device, causal=False),
        _piece(earlier, before, edge >= starts, keys, device, causal=True, backwards=True),
        _piece(earlier, before, edge < starts, keys, device, causal=False),
    )
    return [piece for piece in pieces if piece]


def _piece(
    starts: Bounds,
    stops: Bounds,
    chosen: NDArray[np.bool_],
    keys: int,
    device: torch.device,
    *,
    causal: bool,
    backwards: bool = False,
) -> Piece | None:
    """The chosen queries that see any key, with a segment for each run that one kernel call can serve."""
    (batch, queries), (rows, columns) = starts.shape, np.nonzero(chosen & (starts < stops))
    if not len(rows):
        return None
    starts, stops = rows * keys + starts[rows, columns], rows * keys + stops[rows, columns]
    places = rows * queries + columns
    # Along a segment each bound stays where it is, but for the one that a causal kernel moves by a key.
    goes_on = (np.diff(places) == 1) & (np.diff(rows) == 0)
    goes_on &= (np.diff(starts) == backwards) & (np.diff(stops) == (causal and not backwards))
    firsts = np.flatnonzero(np.concatenate([[True], ~goes_on]))
    lasts = np.append(firsts[1:], len(places)) - 1
    step, heads = (-1, (places[lasts], stops[lasts] - 1)) if backwards else (1, (places[firsts], starts[firsts]))
    return Piece(
        Segments.of(heads[0], lasts + 1 - firsts, batch * queries, device, step),
        Segments.of(heads[1], stops[lasts] - starts[firsts], batch * keys, device, step),
        causal,
    )
