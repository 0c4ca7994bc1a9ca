"""Running a model over one growing sequence. Each way of doing so gives the logits of the token that follows."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from turnout.contracts.batch import Cache, Context, Mask
from turnout.contracts.block import Recorder
from turnout.contracts.loss import soft_cap
from turnout.model.block import BlockBuilder
from turnout.model.generation.kv_cache import CacheView, KeyValues, OneQuery
from turnout.model.gpt import GPT

_LEAST_ROUND_LENGTH = 128
_PROBE_TOKENS = 6
_PROBE_TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Network:
    """A whole model on one device, with each weight held once, in the dtype in which it is used."""

    gpt: GPT
    head: Tensor
    """(vocab_size, d_model), in the compute dtype."""
    block: BlockBuilder

    def indices(self, values: Sequence[int]) -> Tensor:
        """Ids or positions as a (1, length) tensor on the device."""
        return torch.tensor([values], device=self.head.device)

    def hidden(self, tokens: Tensor, positions: Tensor, mask: Mask, cache: Cache | None = None) -> Tensor:
        """(batch, length) ids to the (batch * length, d_model) input of the output projection."""
        gpt = self.gpt
        context = Context(positions, positions, mask, gpt.precision.compute, cache=cache, tokens=tokens, step=gpt.step)
        x = gpt.embed(tokens, context)
        normed: Tensor = gpt.norm(gpt.transform(x, gpt.with_embedding(context, x), gpt.blocks.values()))
        return normed.flatten(0, 1)

    def hidden_of_all(self, ids: Sequence[int]) -> Tensor:
        """`hidden` for a whole sequence, as training computes it."""
        return self.hidden(self.indices(ids), self.indices(range(len(ids))), Mask())

    def logits(self, hidden: Tensor) -> Tensor:
        """(length, d_model) to (length, vocab_size) in fp32."""
        logits = self.block.linear()(hidden.to(self.head.dtype), self.head, None)
        return soft_cap(logits.float(), self.gpt.logit_cap)


class Decoder:
    """Computes the whole sequence again for each token, which is right for any block."""

    def __init__(self, network: Network, capacity: int) -> None:
        self.network, self.capacity = network, capacity

    def next_logits(self, ids: Sequence[int], seen: int) -> Tensor:
        """The (vocab_size,) logits after `ids`, of which the last call had the first `seen`."""
        return self.network.logits(self.network.hidden_of_all(ids)[-1:])[0]


class CachedDecoder(Decoder):
    """Computes only the new tokens."""

    def __init__(self, network: Network, capacity: int) -> None:
        super().__init__(network, capacity)
        self.store = KeyValues(capacity)

    def next_logits(self, ids: Sequence[int], seen: int) -> Tensor:
        tokens, positions = self.network.indices(ids[seen:]), self.network.indices(range(seen, len(ids)))
        mask = OneQuery(seen) if len(ids) == seen + 1 else Mask(seen)
        return self._run(tokens, positions, mask, CacheView(self.store, positions[0], len(ids)))

    def _run(self, tokens: Tensor, positions: Tensor, mask: Mask, cache: CacheView) -> Tensor:
        hidden = self.network.hidden(tokens, positions, mask, cache)
        return self.network.logits(hidden[-1:])[0]


class ReplayingDecoder(CachedDecoder):
    """Records one token's kernels and replays them, since the code that launches them takes as long as they run.

    A recording has fixed shapes, so it attends to a round number of keys, with those after the token masked.
    """

    def __init__(self, network: Network, capacity: int, record: Recorder) -> None:
        super().__init__(network, capacity)
        self._record, self._token, self._position = record, network.indices([0]), network.indices([0])
        self._place = network.indices([0])
        """Where in the cache the token goes. That is its position, except while a step is being recorded."""
        self._replays: dict[int, Callable[[], Tensor]] = {}

    def next_logits(self, ids: Sequence[int], seen: int) -> Tensor:
        if len(ids) != seen + 1:
            return super().next_logits(ids, seen)
        visible = min(round_length(len(ids)), self.capacity)
        self._place.fill_(seen)
        if visible not in self._replays:
            # At the last position: what the host sizes by it then serves all before it.
            self._position.fill_(visible - 1)
            self._replays[visible] = self._record(partial(self._step, visible))
        self._token.fill_(ids[-1])
        self._position.fill_(seen)
        return self._replays[visible]()

    def _step(self, visible: int) -> Tensor:
        later = torch.arange(visible, device=self._position.device) > self._position
        bias = torch.where(later, -torch.inf, 0.0).to(self.network.head.dtype)[None, None]
        return self._run(
            self._token, self._position, OneQuery(bias=bias), CacheView(self.store, self._place[0], visible)
        )


def round_length(tokens: int) -> int:
    """One of few lengths, so that recordings and caches serve many sequences."""
    return max(_LEAST_ROUND_LENGTH, 1 << (tokens - 1).bit_length())


def record_cuda_graph(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        # Kernels are compiled and workspaces made on first use, which a capture does not allow.
        step()
        graph.capture_begin()
        result = step()
        graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def takes_cache(network: Network, window: int) -> bool:
    """Whether the model's blocks work with a key-value cache. If they do not, the user is warned."""
    if network.block.is_static or _cache_agrees(network, min(_PROBE_TOKENS, window)):
        return True
    warnings.warn(
        "The block gives other logits with a key-value cache, so each token is computed from all of its context. "
        "That is right, and slower.",
        stacklevel=2,
    )
    return False


def choose_decoder(network: Network, *, cached: bool, replayed: bool = True) -> Callable[[int], Decoder]:
    """What makes, for a capacity, the fastest decoder that is right for the model's blocks."""
    if not (cached and replayed and network.block.is_static):
        return partial(CachedDecoder if cached else Decoder, network)
    record = record_cuda_graph if network.head.is_cuda else network.block.recorder()
    return partial(CachedDecoder, network) if record is None else partial(ReplayingDecoder, network, record=record)


def _cache_agrees(network: Network, length: int) -> bool:
    """Whether the blocks see earlier tokens through attention alone. A convolution, for one, has no cache."""
    ids = [(97 + 7 * index) % len(network.head) for index in range(length)]
    decoder = CachedDecoder(network, length)
    try:
        stepwise = torch.stack([decoder.next_logits(ids[: seen + 1], seen) for seen in range(length)])
    except RuntimeError:
        return False
    whole = network.logits(network.hidden_of_all(ids))
    spread = (whole - whole.mean(1, keepdim=True)).norm()
    return bool((stepwise - whole).norm() <= _PROBE_TOLERANCE[network.head.dtype] * spread)
