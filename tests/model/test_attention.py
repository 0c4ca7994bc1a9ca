import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.profiler import ProfilerActivity, profile

from tests.support.attention import assert_matches_dense, attention_inputs, dense_attention, document_starts, masks
from turnout.api import Mask, TorchAttention
from turnout.model.attention.cutting import cut

MASKS = masks(batch=3, length=40)


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 2e-2)], ids=str)
def test_every_kind_of_mask_matches_dense_attention(name, dtype, tolerance):
    mask, queries, keys = MASKS[name]
    assert_matches_dense(TorchAttention(), attention_inputs(3, queries, keys, dtype=dtype), mask, tolerance)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.data(), st.integers(1, 9), st.integers(1, 9), st.integers(-10, 10))
def test_any_bounds_match_dense_attention(data, queries, keys, offset):
    row = st.lists(st.integers(-2, 10), min_size=queries, max_size=queries).map(sorted)
    starts = data.draw(st.none() | st.tuples(row, row).map(torch.tensor))
    assert_matches_dense(
        TorchAttention(),
        attention_inputs(2, queries, keys, head_dim=3),
        Mask(offset, starts, data.draw(st.none() | st.integers(1, 9))),
        1e-12,
    )


def test_the_shares_of_parts_of_the_keys_make_up_the_whole_gradient():
    backend, (query, key, value, grad) = TorchAttention(), attention_inputs(2, 24, 24)
    starts = document_starts(2, 24)
    out, lse = backend.forward(query, key, value, Mask(0, starts))
    shares = [
        backend.backward(grad, query, key[:, at : at + 8], value[:, at : at + 8], out, lse, Mask(-at, starts - at))
        for at in (0, 8, 16)
    ]
    leaves = [x.requires_grad_() for x in (query, key, value)]
    expected = torch.autograd.grad(dense_attention(*leaves, Mask(0, starts))[0], leaves, grad)
    dq, dk, dv = zip(*shares, strict=True)
    torch.testing.assert_close((sum(dq), torch.cat(dk, 1), torch.cat(dv, 1)), expected)


def test_nothing_of_queries_times_keys_is_allocated():
    length = 4096
    *qkv, grad = attention_inputs(1, length // 2, length, heads=1, kv_heads=1, head_dim=8, dtype=torch.float32)
    starts = torch.where(torch.arange(length // 2) < 2000, 5, length // 2 + 2000)[None]
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        TorchAttention().attend(*(x.requires_grad_() for x in qkv), Mask(length // 2, starts)).backward(grad)
    assert 0 < max(event.cpu_memory_usage for event in profiler.events()) < length * length // 2


def test_document_starts_are_read_once_until_they_change():
    starts = document_starts(2, 16)
    pieces = cut(Mask(0, starts), starts, 16)
    assert cut(Mask(0, starts.detach()), starts, 16) is pieces
    assert cut(Mask(0, starts.zero_()), starts, 16)[0].queries.lengths == [16, 16]


def test_a_padded_logsumexp_has_a_row_for_each_segment():
    segments = cut(Mask(0, torch.tensor([[0, 0, 2], [0, 0, 0]])), torch.empty(2, 3), 3)[0].queries
    lse = torch.arange(6.0)[None, None]
    inf = torch.inf
    assert segments.pad(lse).shape == (3, 1, 32)
    assert segments.pad(lse)[:, 0, :3].tolist() == [[0, 1, inf], [2, inf, inf], [3, 4, 5]]
    assert segments.unpad(segments.pad(lse)).equal(lse)


def test_document_masks_compile_into_one_graph():
    *qkv, grad = attention_inputs(2, 16, 16)
    leaves, attend = [x.requires_grad_() for x in qkv], TorchAttention().attend
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    for seed in range(2):
        mask = Mask(0, document_starts(2, 16, seed))
        torch.testing.assert_close(*(torch.autograd.grad(f(*leaves, mask), leaves, grad) for f in (compiled, attend)))


def test_eager_attention_does_not_import_the_compiler():
    code = """
import sys, torch
from turnout.api import Mask, TorchAttention
x = torch.randn(1, 4, 1, 8, requires_grad=True)
TorchAttention().attend(x, x, x, Mask(0, torch.tensor([[0, 0, 2, 2]]))).sum().backward()
sys.exit("torch._dynamo" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_window_costs_a_few_pieces_with_no_key_outside_it():
    pieces = cut(Mask(window=16), torch.empty(1, 1024), 1024)
    assert len(pieces) == 2 and max(piece.keys.longest for piece in pieces) == 16
    assert sum(len(piece.keys.lengths) for piece in pieces) < 2 * 1024 // 16 + 2
