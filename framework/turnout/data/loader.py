"""Batches on the device, read ahead of the steps that use them.

A thread reads many steps' samples at a time, in NumPy. So a short step pays microseconds for its batch, and the
thread rarely wants the interpreter, and never a share of PyTorch's thread pool.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from functools import lru_cache, partial
from itertools import chain, islice, pairwise, takewhile
from operator import itemgetter

import numpy as np
import torch
from numpy.typing import NDArray

from turnout.base.errors import RunError
from turnout.base.hardware import World
from turnout.base.transfer import to_device
from turnout.contracts.batch import IGNORE, Batch
from turnout.contracts.partitioner import Partitioner
from turnout.data.corpus import Data
from turnout.data.foresight import piece_size
from turnout.data.span import Arrays, Span
from turnout.model.random import sample_keys

_TOKENS_PER_READ = 2**17
_READS_AHEAD = 3
_SAMPLES_ORDERED_AT_ONCE = 2048
"""A call to a partitioner costs about the same for one sample as for this many."""
_VALIDATION_BLOCK_TOKENS = 2**13
"""Runs whose `seq_len` differs by a power of two then score the same tokens, as long as it is no more than this."""


@contextmanager
def training_batches(
    data: Data, partitioner: Partitioner, *, ranks: World, steps: range, seed: int, dropout: bool, device: torch.device
) -> Iterator[Iterator[Batch]]:
    """A context that gives this data rank's whole batch for each step. An error comes at the step it belongs to.

    Meanwhile, the first data rank gathers what checkpoints keep about the data.
    """
    rank = ranks.rank
    rows = len(partitioner.deal(1, rank))
    together = max(1, _SAMPLES_ORDERED_AT_ONCE // rows)

    @lru_cache(maxsize=1)
    def schedule(first: int) -> NDArray[np.int64]:
        """(steps, 2, rows): the positions and ids of the steps from `steps[first]` on."""
        positions = np.stack([partitioner.deal(step, rank) for step in steps[first : first + together]])
        return np.stack([positions, partitioner.order(positions.ravel()).reshape(positions.shape)], axis=1)

    piece = piece_size(data, partitioner, ranks, steps) if any(span.stream.remote for span in data.train) else 0

    def read(numbers: range) -> Arrays:
        data.pieces.size = piece if numbers.start else 0  # The first step waits for its own samples alone.
        positions, ids = np.hstack([schedule(number - number % together)[number % together] for number in numbers])
        arrays = read_samples(data, ids, positions)
        return {**arrays, "keys": sample_keys(seed, positions)} if dropout else arrays

    with (
        data.findings.gathering() if rank == 0 else nullcontext(),
        closing(_read_ahead(read, len(steps), rows, data.seq_len, device)) as batches,
    ):
        yield batches


def validation_batches(
    data: Data, *, ranks: World, size: int, device: torch.device, limit: int | None = None
) -> Iterator[Batch]:
    """This data rank's share of the validation data. Over the ranks, every token is a label exactly once.

    All ranks get the same number of batches, of one size up to `size`, padded with `IGNORE`. With a `limit`, there
    are only that many samples, in evenly spaced blocks.
    """
    counts = [span.windows for span in data.validation]
    chosen = min(sum(counts), limit or sum(counts))
    block = max(1, _VALIDATION_BLOCK_TOKENS // data.seq_len)
    blocks, spare = -(-chosen // block), (sum(counts) - chosen) // block
    per_rank = -(-chosen // ranks.size)
    batches = -(-per_rank // size)
    rows = -(-per_rank // max(batches, 1))

    def read(numbers: range) -> Arrays:
        samples = np.arange(numbers.start * rows, numbers.stop * rows) * ranks.size + ranks.rank
        ids = samples + samples // block * spare // blocks * block
        return _read(data, data.validation, counts, np.where(samples < chosen, ids, -1))

    return _read_ahead(read, batches, rows, data.seq_len, device)


def read_samples(data: Data, ids: NDArray[np.int64], positions: NDArray[np.int64] | int = 0) -> Arrays:
    """These training samples. Those whose `positions` in the run's order lie past `train.epochs` are padding."""
    if not 0 <= ids.min() <= ids.max() < data.samples:
        raise RunError(f"The partitioner gave sample ids from {ids.min()} to {ids.max()}, of {data.samples} samples.")
    ids = ids if data.last_position is None else np.where(positions < data.last_position, ids, -1)
    return _read(data, data.train, [span.samples for span in data.train], ids)


def _read(data: Data, spans: Sequence[Span], counts: Sequence[int], ids: NDArray[np.int64]) -> Arrays:
    """Ids run through the spans, `counts` of them in each. What lies past the end of a span, or of all, is padding."""
    shape = len(ids), data.seq_len
    arrays = {"windows": np.full((len(ids), data.seq_len + 1), IGNORE, np.int64)}
    if data.masked:
        arrays["starts"] = np.zeros(shape, np.int64)
    if data.packed:
        arrays |= {"labeled": np.ones(shape, np.int64), "positions": np.tile(np.arange(data.seq_len), (len(ids), 1))}
    for span, count in zip(spans, counts, strict=True):
        if len(rows := np.flatnonzero((ids >= 0) & (ids < count))):
            span.fill(arrays, rows, ids[rows])
        ids = ids - count
    return arrays


def _read_ahead(
    read: Callable[[range], Arrays], count: int, rows: int, seq_len: int, device: torch.device
) -> Generator[Batch, None, None]:
    """`count` batches of `rows` samples each, from a function that reads a range of them."""

    def deliver(arrays: Arrays) -> Iterator[Batch]:
        whole = Batch.from_windows(**{name: torch.from_numpy(array) for name, array in arrays.items()})
        whole = whole.map(partial(to_device, device=device))
        return (whole.map(itemgetter(slice(row, row + rows))) for row in range(0, len(whole), rows))

    together = max(1, _TOKENS_PER_READ // max(1, rows * seq_len))
    # The first batch is read alone, so that it waits for nothing else, and the reads then double.
    doubling = [2**n - 1 for n in range(together.bit_length())]
    edges = chain(doubling, range(2 * doubling[-1] + 1, count + together, together), [count])
    groups = takewhile(len, (range(count)[first:stop] for first, stop in pairwise(edges)))
    reader = ThreadPoolExecutor(1, "turnout-loader")
    ahead: deque[tuple[range, Future[Arrays]]] = deque()
    try:
        while True:
            ahead.extend((group, reader.submit(read, group)) for group in islice(groups, _READS_AHEAD - len(ahead)))
            if not ahead:
                return
            group, future = ahead.popleft()
            if future.exception() is None:
                yield from deliver(future.result())
            else:
                # The batches before the faulty one are good.
                for index in range(len(group)):
                    yield from deliver(read(group[index : index + 1]))
    finally:
        reader.shutdown(cancel_futures=True)
