"""The embedding of tokens or of positions."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from turnout.contracts.shape import ModelShape
from turnout.model.functions import widen
from turnout.model.layers import Normal


class Embedding(nn.Module):
    """A row for each token or position."""

    in_place = False
    """Whether the backward pass adds each row's gradient straight to an fp32 `weight.grad`. Autograd would first
    spread the rows over a matrix of zeros, at the moment when a step holds the most memory."""

    def __init__(self, rows: int, shape: ModelShape) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, shape.d_model))
        self.initial = {"weight": Normal(std=shape.init_std)}

    def forward(self, ids: Tensor) -> Tensor:
        """(...) ids to (..., d_model), in fp32 or wider so that repeated ids' gradients add up exactly."""
        learning = self.weight.requires_grad and torch.is_grad_enabled()
        if learning and self.in_place:
            rows = widen(F.embedding(ids, self.weight.detach())).requires_grad_()
            rows.register_hook(partial(self._add_gradient, ids))
            return rows
        if learning and ids.is_cpu and self.weight.itemsize < 4:
            # The CPU's backward sums in the weight's dtype, where CUDA's sums in fp32.
            used, index = ids.unique(return_inverse=True)
            return F.embedding(index, widen(F.embedding(used, self.weight)))
        return widen(F.embedding(ids, self.weight))

    def _add_gradient(self, ids: Tensor, grad: Tensor) -> None:
        if self.weight.grad is None:
            self.weight.grad = grad.new_zeros(self.weight.shape)
        self.weight.grad.index_add_(0, ids.flatten(), grad.flatten(0, -2))
