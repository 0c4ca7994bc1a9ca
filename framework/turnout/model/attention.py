"""Attention on PyTorch's own kernels."""

import torch
from torch import Tensor
from torch.nn import functional as F

from turnout.contracts.attention import AttentionBackend
from turnout.model.batch import Mask
from turnout.model.layers import widen


class TorchAttention(AttentionBackend):
    name = "torch"

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> Tensor:
        if mask.offset or mask.starts is not None:
            return super().attend(query, key, value, mask)
        heads = (part.transpose(1, 2) for part in (query, key, value))
        return F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True).transpose(1, 2)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
        with torch.autocast(query.device.type, enabled=False):
            scores = _scores(query, key, mask)
            lse = scores.logsumexp(-1)
            weights = (scores - lse.nan_to_num(neginf=0)[..., None]).exp()
            out = torch.einsum("bhgqk,bkhd->bqhgd", weights, widen(value))
        return out.flatten(2, 3).to(query.dtype), lse.flatten(1, 2)

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, mask: Mask
    ) -> tuple[Tensor, Tensor, Tensor]:
        heads = (key.shape[2], -1)
        weights = (_scores(query, key, mask) - lse.nan_to_num(neginf=0).unflatten(1, heads)[..., None]).exp()
        g, q, o = (widen(part).unflatten(2, heads) for part in (grad, query, out))
        spread = torch.einsum("bqhgd,bkhd->bhgqk", g, widen(value))
        d = weights * (spread - (g * o).sum(-1).permute(0, 2, 3, 1)[..., None]) * query.shape[-1] ** -0.5
        return (
            torch.einsum("bhgqk,bkhd->bqhgd", d, widen(key)).flatten(2, 3).to(query.dtype),
            torch.einsum("bhgqk,bqhgd->bkhd", d, q).to(key.dtype),
            torch.einsum("bhgqk,bqhgd->bkhd", weights, g).to(value.dtype),
        )


def _scores(query: Tensor, key: Tensor, mask: Mask) -> Tensor:
    scores = torch.einsum("bqhgd,bkhd->bhgqk", widen(query).unflatten(2, (key.shape[2], -1)), widen(key))
    seen = mask.dense(query.shape[1], key.shape[1], query.device)[:, None, None]
    return (scores * query.shape[-1] ** -0.5).masked_fill(~seen, -torch.inf)
