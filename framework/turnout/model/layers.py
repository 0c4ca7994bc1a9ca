"""The layers that blocks are made of. Each owns its parameters, and leaves the computing to the run's kernels."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from turnout.base.internals import has_hooks
from turnout.contracts.batch import Context
from turnout.contracts.shape import ModelShape
from turnout.model import rotary
from turnout.model.functions import widen
from turnout.model.kernels import REFERENCE, ActivationKind, DropoutSite, Kernels, NormWeights, Projection, Rotation
from turnout.model.quantizer import Quantizer, quantized_linear


@dataclass(frozen=True)
class Normal:
    """The distribution that a parameter starts from. A module names its own in a dict, `initial`."""

    mean: float = 0.0
    std: float = 0.0


class Layer(nn.Module):
    """A module that is handed the run's kernels. Until then it runs on the references."""

    kernels: Kernels = REFERENCE


def is_plain(layer: nn.Module, kind: type[Layer]) -> bool:
    """Whether nothing has replaced, wrapped or hooked a layer, so that it may be fused with those around it."""
    return (
        isinstance(layer, kind)
        and type(layer).forward is kind.forward
        and "forward" not in layer.__dict__
        and not has_hooks(layer)
    )


class Linear(Layer, nn.Linear):
    """A projection whose weights start with a given standard deviation. A block's `nn.Linear` becomes one."""

    adds_bias = True
    """Of the tensor-parallel ranks whose outputs are summed, only one adds it."""
    packed: Mapping[str, int] | None = None
    """If it is several projections in one: the name and size of each run of outputs, in an order that repeats."""
    quantizer: Quantizer | None = None
    """Set under `precision.matmul`."""

    def __init__(self, inputs: int, outputs: int, *, bias: bool, std: float) -> None:
        super().__init__(inputs, outputs, bias=bias)
        self.initial = {"weight": Normal(std=std), "bias": Normal()}

    def reset_parameters(self) -> None:
        # Drawing on the meta device does nothing, except that newer versions of PyTorch import sympy for it.
        if not self.weight.is_meta:
            super().reset_parameters()

    def projection(self) -> Projection:
        return Projection(self.weight, self.bias if self.adds_bias else None)

    def forward(self, x: Tensor) -> Tensor:
        """(..., inputs) to (..., outputs)."""
        if self.quantizer is not None and torch.is_grad_enabled():
            return quantized_linear(self.quantizer, x, self.projection())
        return self.kernels.linear(x, self.weight, self.bias if self.adds_bias else None)


class Norm(Layer):
    """LayerNorm or RMSNorm, as the shape says, with fp32 statistics for any input and parameter dtype.

    `width` is `d_model` unless it is given, as `head_dim` for a norm of each head.
    """

    def __init__(self, shape: ModelShape, width: int | None = None) -> None:
        super().__init__()
        self.rms, self.eps, self.width = shape.norm == "rmsnorm", shape.norm_eps, width or shape.d_model
        self.weight = nn.Parameter(torch.empty(self.width))
        self.bias = nn.Parameter(torch.empty(self.width)) if not self.rms and shape.bias else None
        self.initial = {"weight": Normal(mean=1.0), "bias": Normal()}

    def weights(self) -> NormWeights:
        return NormWeights(self.weight, self.bias, self.eps, self.rms)

    def forward(self, x: Tensor) -> Tensor:
        """(..., width) to the same shape and dtype."""
        return self.kernels.norm(x, self.weights())

    def fork(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """The residual stream to go on with, and its norm for a branch. One kernel then adds their two gradients."""
        if is_plain(self, Norm):
            return self.kernels.add_norm(x, None, None, self.weights(), context.dtype)
        return x, self(x)

    def over_heads(self, x: Tensor, context: Context) -> Tensor:
        """One norm over all of (batch, length, heads, head_dim), also where other ranks have some of the heads."""
        if (total := context.sum_features) is None:
            normed: Tensor = self(x.flatten(2))
            return normed.view(x.shape)
        (gain, shift, eps, rms), wide = self.weights(), widen(x.flatten(2))
        wide = wide if rms else wide - total(wide.sum(-1, keepdim=True)) / self.width
        normed = wide * (total(wide.square().sum(-1, keepdim=True)) / self.width + eps).rsqrt() * gain
        return (normed if shift is None else normed + shift).to(x.dtype).view(x.shape)


class _Dropping(Layer):
    site: Tensor

    def __init__(self, rate: float, site: int) -> None:
        super().__init__()
        self.rate = rate
        # A tensor, so that all layers share one compiled graph.
        self.register_buffer("site", torch.tensor(site), persistent=False)

    def _site(self, context: Context) -> DropoutSite | None:
        if context.keys is None or not self.rate:
            return None
        return DropoutSite(context.keys, context.stream_positions, self.site, self.rate)


class Dropout(_Dropping):
    """Dropout whose mask depends only on the sample, the site, the position and the feature.

    Each use in a model has its own `site`.
    """

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """(batch, rows, width) to the same shape and dtype."""
        site = self._site(context)
        return x if site is None else self.kernels.dropout(x, site)


class Residual(_Dropping):
    """Adds a branch's output to the residual stream, after dropout as `Dropout(rate, site)` applies it."""

    def forward(self, x: Tensor, branch: Tensor, context: Context) -> Tensor:
        """The new (batch, rows, d_model) residual stream, in the dtype of `x`."""
        return self.kernels.add(x, branch, self._site(context))

    def with_norm(self, x: Tensor, branch: Tensor, norm: Norm, context: Context) -> tuple[Tensor, Tensor]:
        """The same, and in the same pass its norm for the next branch."""
        if is_plain(self, Residual) and is_plain(norm, Norm):
            return self.kernels.add_norm(x, branch, self._site(context), norm.weights(), context.dtype)
        x = self(x, branch, context)
        return x, norm(x)


class Rotary(Layer):
    """Rotary positions, if the shape has them in this layer."""

    frequency_bits: Tensor | None

    def __init__(self, shape: ModelShape, layer: int = 0) -> None:
        super().__init__()
        rotates = shape.rotates(layer)
        # As integers, since a precision policy narrows floating-point buffers, and these must stay fp32.
        bits = rotary.frequencies(shape).view(torch.int32) if rotates else None
        self.register_buffer("frequency_bits", bits, persistent=False)
        self.magnitude = rotary.magnitude(shape) if rotates else 1.0

    def rotation(self, context: Context) -> Rotation | None:
        bits = self.frequency_bits
        return None if bits is None else Rotation(context.positions, bits.view(torch.float32), self.magnitude)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """(batch, length, heads, head_dim) queries or keys to the same shape and dtype."""
        rotation = self.rotation(context)
        return x if rotation is None else self.kernels.rope(x, rotation)


class _Gelu(Layer, nn.GELU):
    def forward(self, x: Tensor) -> Tensor:
        kind: ActivationKind = "gelu_tanh" if self.approximate == "tanh" else "gelu"
        return self.kernels.activate(x, None, kind)


_ADOPTED: dict[type[nn.Module], type[Layer]] = {nn.Linear: Linear, nn.GELU: _Gelu}


def use_kernels(module: nn.Module, kernels: Kernels) -> None:
    """Hand the kernels to each layer in a module, and adopt those of PyTorch's own that have a counterpart."""
    for part in module.modules():
        # In place, so that hooks and references to the module stay good.
        part.__class__ = _ADOPTED.get(type(part), type(part))
        if isinstance(part, Layer):
            part.kernels = kernels
