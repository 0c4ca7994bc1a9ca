"""Attention on PyTorch's own kernels, for every mask, in memory that is linear in the length."""

import torch
from torch import Tensor
from torch.nn import functional as F

from turnout.contracts.batch import Mask
from turnout.model.attention.pieces import Piece
from turnout.model.attention.piecewise import Gradients, PiecewiseAttention
from turnout.model.attention.sdpa import fastest_kernel, has_flash


class TorchAttention(PiecewiseAttention):
    """cuDNN, flash or memory-efficient attention on a GPU, and PyTorch's tiled kernel on a CPU."""

    name = "torch"

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> Tensor:
        plain = not mask.offset and mask.starts is None and query.shape[1] == key.shape[1]
        plain = plain and (mask.window is None or mask.window >= key.shape[1])
        if not (plain and _stays_fused(query, key)):
            return super().attend(query, key, value, mask)
        q, k, v = (part.transpose(1, 2) for part in (query, key, value))
        grouped = query.shape[2] != key.shape[2]
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped).transpose(1, 2)

    def slides(self, query: Tensor, key: Tensor) -> bool:
        return query.is_cuda and has_flash(query, key, key)

    def forward_piece(
        self, query: Tensor, key: Tensor, value: Tensor, piece: Piece, scale: float
    ) -> tuple[Tensor, Tensor]:
        return fastest_kernel(query, key, value, piece)(piece, scale).forward(query, key, value)

    def backward_piece(
        self,
        grad: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor,
        lse: Tensor,
        piece: Piece,
        scale: float,
    ) -> Gradients:
        return fastest_kernel(query, key, value, piece)(piece, scale).backward(grad, query, key, value, out, lse)


def _stays_fused(query: Tensor, key: Tensor) -> bool:
    """Whether PyTorch's public function has a fused kernel for these inputs. Without one it writes out the scores."""
    if not query.is_cuda:
        return True
    head_dim = query.shape[3]
    if query.shape[2] == key.shape[2]:
        return head_dim % 8 == 0
    return query.dtype.itemsize == 2 and head_dim <= 128 and torch.cuda.get_device_capability(query.device) >= (8, 0)
