"""The layers that blocks are made of, in plain PyTorch. Every kernel is checked against these."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from turnout.contracts.batch import Context
from turnout.contracts.shape import ModelShape
from turnout.model.random import fold


@dataclass(frozen=True)
class Normal:
    """The distribution that a parameter starts from. A module names its own in a dict, `initial`."""

    mean: float = 0.0
    std: float = 0.0


def widen(x: Tensor) -> Tensor:
    """`x` in fp32 or wider, the precision of statistics, angles and losses."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


class Linear(nn.Linear):
    """A projection whose weights start with a given standard deviation."""

    def __init__(self, inputs: int, outputs: int, *, bias: bool, std: float) -> None:
        super().__init__(inputs, outputs, bias=bias)
        self.initial = {"weight": Normal(std=std), "bias": Normal()}

    def reset_parameters(self) -> None:
        # Drawing on the meta device does nothing, except that newer versions of PyTorch import sympy for it.
        if not self.weight.is_meta:
            super().reset_parameters()


class Norm(nn.Module):
    """LayerNorm or RMSNorm, as the shape says, with fp32 statistics for any input and parameter dtype."""

    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.rms, self.eps = shape.norm == "rmsnorm", shape.norm_eps
        self.weight = nn.Parameter(torch.empty(shape.d_model))
        self.bias = nn.Parameter(torch.empty(shape.d_model)) if shape.bias and not self.rms else None
        self.initial = {"weight": Normal(mean=1.0), "bias": Normal()}

    def forward(self, x: Tensor) -> Tensor:
        """(..., d_model) to the same shape and dtype."""
        wide, gain = widen(x), widen(self.weight)
        if self.rms:
            return F.rms_norm(wide, gain.shape, gain, self.eps).to(x.dtype)
        shift = None if self.bias is None else widen(self.bias)
        return F.layer_norm(wide, gain.shape, gain, shift, self.eps).to(x.dtype)


def dropout_mask(keys: Tensor, positions: Tensor, site: Tensor | int, width: int, rate: float) -> Tensor:
    """Which features are kept, as (batch, rows, width) booleans, from (batch,) keys and (batch, rows) positions."""
    rows = fold(fold(keys, site)[:, None], positions)
    return fold(rows[..., None], torch.arange(width, device=keys.device)) >= int(rate * 2**32)


class Dropout(nn.Module):
    """Dropout whose mask depends only on the sample, the site, the position and the feature.

    Each use in a model has its own `site`. It is held as a tensor so that all layers share one compiled graph.
    """

    site: Tensor

    def __init__(self, rate: float, site: int) -> None:
        super().__init__()
        self.rate = rate
        self.register_buffer("site", torch.tensor(site), persistent=False)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """(batch, rows, width) to the same shape and dtype."""
        if context.keys is None or not self.rate:
            return x
        kept = dropout_mask(context.keys, context.stream_positions, self.site, x.shape[-1], self.rate)
        return x * kept * (1 / (1 - self.rate))


def rotary_angles(positions: Tensor, head_dim: int, theta: float) -> Tensor:
    """(batch, length) positions to (batch, length, head_dim / 2) fp32 angles."""
    exponents = torch.arange(0, head_dim, 2, device=positions.device, dtype=torch.float32) / head_dim
    return positions[..., None] * (1 / theta**exponents)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Rotary positions on (batch, length, heads, head_dim): feature `i` pairs with `i + head_dim / 2`."""
    first, second = widen(x).chunk(2, dim=-1)
    cos, sin = angles.cos()[:, :, None], angles.sin()[:, :, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


class Embedding(nn.Module):
    """A table with a row for each token or position."""

    in_place = False
    """Whether the backward pass adds each row's gradient straight to an fp32 `weight.grad`. Autograd would first
    spread the rows over a table of zeros, at the moment when a step holds the most memory."""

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
            # The CPU's backward sums in the table's dtype, where CUDA's sums in fp32.
            used, index = ids.unique(return_inverse=True)
            return F.embedding(index, widen(F.embedding(used, self.weight)))
        return widen(F.embedding(ids, self.weight))

    def _add_gradient(self, ids: Tensor, grad: Tensor) -> None:
        if self.weight.grad is None:
            self.weight.grad = grad.new_zeros(self.weight.shape)
        self.weight.grad.index_add_(0, ids.flatten(), grad.flatten(0, -2))
