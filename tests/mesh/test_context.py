"""Context parallelism, token by token."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from tests.mesh.harness import FAST, Case, build
from tests.support.models import random_batch, relative_error, small_shape
from turnout.api import IGNORE, Mask, TorchAttention
from turnout.testing.ranks import run_ranks
from turnout_plugins.mesh.context import ContextParallelAttention
from turnout_plugins.mesh.exchange import AllGather, Exchange, Ring
from turnout_plugins.mesh.tokens import own_tokens

SECOND = 6
"""Where the second document starts: inside a chunk, so that both ranks have tokens of both."""


def two_documents(changed):
    batch = replace(random_batch(small_shape(), samples=1), keys=None)
    batch.tokens[0, 1] = changed
    return replace(batch, starts=SECOND * (batch.positions >= SECOND))


def token_losses(mesh, distributed=True):
    """This rank's share of each token's loss, (2, length), for two values of a token in the first document."""
    _, _, model = build(Case(mesh, **FAST), distributed)
    rows = []
    for batch in map(two_documents, (3, 4)):
        alone = (replace(batch, labels=batch.labels.masked_fill(batch.positions != n, IGNORE)) for n in range(16))
        rows.append(torch.stack([model.forward([one]) for one in alone]))
    return torch.stack(rows)


@pytest.mark.parametrize("rotate", ["allgather", "ring"])
def test_packed_documents_have_the_losses_of_one_process_and_do_not_see_each_other(rotate):
    losses = sum(run_ranks(2, token_losses, {"cp": 2, "cp_rotate": rotate}))
    torch.testing.assert_close(losses, token_losses({}, distributed=False), rtol=1e-6, atol=0)
    assert losses[0, SECOND:].equal(losses[1, SECOND:])
    assert (losses[0, 1:SECOND] != losses[1, 1:SECOND]).all()


@pytest.mark.parametrize(("length", "cp", "tp"), [(16, 2, 1), (17, 3, 1), (1, 4, 2), (10, 1, 4), (50, 2, 3)])
def test_each_label_goes_to_one_rank_with_its_token_and_position(length, cp, tp):
    batch = random_batch(small_shape(seq_len=length))
    parts = [own_tokens(batch, cp, rank, tp) for rank in range(cp)]
    assert all(part.tokens.shape == parts[0].tokens.shape and part.tokens.shape[1] % tp == 0 for part in parts)
    tokens, labels, positions = (torch.cat([vars(part)[key] for part in parts], 1) for key in list(vars(batch))[:3])
    real = labels[0] != IGNORE
    order = positions[0, real].argsort()
    assert tokens[:, real][:, order].equal(batch.tokens)
    assert labels[:, real][:, order].equal(batch.labels)


class Counting(TorchAttention):
    """Counts the pairs of a query and a key that it sees."""

    pairs = 0

    def forward(self, query, key, value, mask):
        self.pairs += int(mask.dense(query.shape[1], key.shape[1], query.device).sum())
        return super().forward(query, key, value, mask)


def work_and_memory(length):
    """For each exchange: the pairs, and the most bytes in use at once over a forward and backward pass."""
    found = {}
    for exchange in (AllGather, Ring):
        counting = Counting()
        inputs = torch.randn(3, 1, length, 2, 64).requires_grad_().unbind()
        ContextParallelAttention(counting, exchange(dist.group.WORLD)).forward(*inputs, Mask())
        attention = ContextParallelAttention(TorchAttention(), exchange(dist.group.WORLD))
        with torch.profiler.profile(profile_memory=True) as profile:
            torch.autograd.grad(attention.attend(*inputs, Mask()).sum(), inputs)
        events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
        found[exchange] = counting.pairs, int(changes.cumsum(0).max())
    return found


def test_all_ranks_do_the_same_work_and_the_memory_of_a_ring_does_not_grow_with_them():
    found = {ranks: run_ranks(ranks, work_and_memory, 32) for ranks in (4, 8)}
    for ranks, results in found.items():
        causal_pairs = (32 * ranks) * (32 * ranks + 1) // 2
        assert {result[kind][0] for result in results for kind in result} == {causal_pairs // ranks}
    ring, gather = ({n: max(result[kind][1] for result in found[n]) for n in found} for kind in (Ring, AllGather))
    assert ring[8] < 1.1 * ring[4]
    assert gather[8] > 1.5 * ring[8]


class InOneProcess(Exchange):
    """Plays one rank, given all ranks' keys and values, and adds its shares of their gradients to `totals`."""

    def __init__(self, rank, held, totals):
        self.size, self.rank, self.held, self.totals = len(held), rank, held, totals

    def visit(self, own):
        return ((source % self.size, self.held[source]) for source in range(self.rank, self.rank - self.size, -1))

    def send_home(self, shares):
        for source, share in shares:
            self.totals[source] += share
        return self.totals[self.rank]


ON_GPU = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))


@pytest.mark.parametrize("device", ["cpu", ON_GPU])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize(("cp", "chunk", "documents"), [(2, 64, False), (3, 21, True), (5, 1, True), (4, 40, True)])
def test_merged_pieces_agree_with_whole_attention_in_float64(device, dtype, tolerance, cp, chunk, documents):
    torch.manual_seed(cp)
    batch = random_batch(small_shape(seq_len=2 * cp * chunk), samples=2)
    starts = (batch.positions * (batch.tokens < 3)).cummax(1).values if documents else None
    whole = [torch.randn(*batch.tokens.shape, heads, 32).to(dtype) for heads in (4, 2, 2, 4)]
    *inputs, grad = (tensor.double().requires_grad_() for tensor in whole)
    out = TorchAttention().attend(*inputs, Mask(starts=starts))
    expected = [out, *torch.autograd.grad(out, inputs, grad)]

    columns = [own_tokens(batch, cp, rank, tp=1).positions[0] for rank in range(cp)]
    parts = [[tensor[:, own].to(device) for tensor in whole] for own in columns]
    held = [torch.stack(part[1:3]) for part in parts]
    found, totals = [], [torch.zeros_like(pair, dtype=torch.float32) for pair in held]
    for rank, (*inputs, grad) in enumerate(parts):
        attention = ContextParallelAttention(TorchAttention(), InOneProcess(rank, held, totals))
        mask = Mask(starts=starts[:, columns[rank]].to(device) if documents else None)
        out = attention.attend(inputs[0].requires_grad_(), *inputs[1:], mask)
        found.append((out, *torch.autograd.grad(out, inputs[0], grad), *totals[rank]))
    for pieces, right in zip(zip(*found, strict=True), expected, strict=True):
        assert relative_error(torch.cat(pieces, 1), right[:, torch.cat(columns)]) < tolerance
