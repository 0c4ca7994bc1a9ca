"""Attention written out densely in float64, and the masks on which back ends are compared with it."""

import torch

from tests.support.models import relative_error
from turnout.api import Mask


def dense_attention(query, key, value, mask):
    """The output and the logsumexp, with 0 and -inf for a query that sees nothing."""
    key, value = (x.repeat_interleave(query.shape[2] // key.shape[2], 2) for x in (key, value))
    seen = mask.dense(query.shape[1], key.shape[1], query.device)[:, None]
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key) * query.shape[-1] ** -0.5
    weights = scores.masked_fill(~seen, -1e30).softmax(-1) * seen
    return torch.einsum("bhqk,bkhd->bqhd", weights, value), scores.detach().masked_fill(~seen, -torch.inf).logsumexp(-1)


def document_starts(batch, length, seed=0, device="cpu"):
    """Rows of about five documents, of which some have a single token."""
    begins = torch.rand(batch, length, generator=torch.Generator().manual_seed(seed)) < 4 / length
    begins[0, 1:3] = True
    return (torch.arange(length) * begins).cummax(1).values.to(device)


def masks(batch, length, device="cpu"):
    """By name: the mask, and its numbers of queries and keys. `length` is a multiple of 4."""
    starts, quarter = document_starts(batch, length, device=device), length // 4
    third = starts[:, 2 * quarter : 3 * quarter]
    return {
        "causal": (Mask(), length, length),
        "documents": (Mask(0, starts), length, length),
        "gathered keys": (Mask(2 * quarter), quarter, length),
        "gathered keys, documents": (Mask(2 * quarter, third), quarter, length),
        "earlier keys": (Mask(quarter), quarter, quarter),
        "earlier keys, documents": (Mask(quarter, third - quarter), quarter, quarter),
        "later keys": (Mask(-quarter), quarter, quarter),
        "straddling": (Mask(-3), length, 2 * quarter),
        "straddling, documents": (Mask(-3, starts - 3), length, 2 * quarter),
        "window": (Mask(window=quarter - 1), length, length),
        "window of one": (Mask(window=1), quarter, quarter),
        "window, documents": (Mask(0, starts, quarter), length, length),
        "window, gathered keys": (Mask(2 * quarter, None, quarter + 1), quarter, length),
        "window, earlier keys": (Mask(quarter, None, quarter - 1), quarter, quarter),
        "window, earlier keys, documents": (Mask(quarter, third - quarter, quarter + 2), quarter, quarter),
        "window, straddling, documents": (Mask(-3, starts - 3, 5), length, 2 * quarter),
        "next token": (Mask(length - 2), 1, length - 1),
    }


def attention_inputs(batch, queries, keys, heads=4, kv_heads=2, head_dim=16, dtype=torch.float64, device="cpu"):
    """Queries, keys, values and an output gradient. Only their last axis is dense, as in a packed projection."""
    generator = torch.Generator().manual_seed(queries * keys)
    sizes = (queries, heads), (keys, kv_heads), (keys, kv_heads), (queries, heads)
    return [torch.randn(batch, *size, 3, head_dim, generator=generator).to(device, dtype)[..., 1, :] for size in sizes]


def assert_matches_dense(backend, inputs, mask, tolerance):
    """Both the explicit passes and the differentiable function."""
    *qkv, grad = inputs
    exact = [x.double().detach().requires_grad_() for x in qkv]
    expected, expected_lse = dense_attention(*exact, mask)
    expected = [expected, *torch.autograd.grad(expected, exact, grad.double())]

    out, lse = backend.forward(*qkv, mask)
    torch.testing.assert_close(lse.double(), expected_lse, rtol=tolerance, atol=tolerance)
    leaves = [x.detach().requires_grad_() for x in qkv]
    attended = backend.attend(*leaves, mask)
    for results in (
        [out, *backend.backward(grad, *qkv, out, lse, mask)],
        [attended, *torch.autograd.grad(attended, leaves, grad)],
    ):
        for actual, wanted in zip(results, expected, strict=True):
            assert (actual.shape, actual.dtype) == (wanted.shape, grad.dtype)
            assert relative_error(actual, wanted, floor=0.1) < tolerance
