"""Rows of a table, in fp32. Their gradients are summed in fp32 too, straight into the table's."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor) -> Tensor:
        ctx.rows = len(table)
        ctx.save_for_backward(ids)
        return F.embedding(ids, table).float()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (ids,) = ctx.saved_tensors
        return torch.ops.aten.embedding_dense_backward(grad, ids, ctx.rows, -1, False), None


def lookup(table: Tensor, ids: Tensor) -> Tensor:
    """(...) ids to (..., width)."""
    rows: Tensor = _Lookup.apply(table, ids)  # type: ignore[no-untyped-call]
    return rows
