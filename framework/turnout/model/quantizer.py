"""One projection's matmuls in 8 bits, forward and backward: which operands are quantized, and with what scales.

fp8 has one scale for each operand, from the steps before. int8 gives each token and each output its own, and computes
the weight's gradient in 16 bits, since that sums over tokens and so cannot use their scales.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from turnout.model.functions import gradient_dtype, matmul_dtype
from turnout.model.kernels import ActivationKind, Kernels, Projection
from turnout.model.quantized import Quantized, row_scales

INPUT, WEIGHT, GRADIENT = range(3)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fn, torch.float8_e5m2)
"""Of the three operands. Gradients need the wider range."""


class Quantizer(ABC):
    """A `Linear` that has one multiplies through it whenever autograd is on."""

    ready = True
    """False while its scales are unknown. The projection then runs in 16 bits, and shows it its operands."""
    keeps_weight = True
    """Whether the 8-bit weight is kept through a step. A mesh that frees gathered weights turns this off."""
    used = False
    """Whether its projection has been called in 8 bits. A block may use a weight without calling its layer."""
    over_inputs: Callable[[Tensor], Tensor] | None = None
    """Where ranks divide the inputs: from some magnitudes to the largest of each over those ranks."""
    over_outputs: Callable[[Tensor], Tensor] | None = None
    """The same where they divide the outputs."""
    has_wide_gradient: bool
    """Whether the weight's gradient is computed from the operands as they came."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self._weight: Quantized | None = None

    @abstractmethod
    def target(self, operand: int, like: Tensor, *, values: bool = True, transposed: bool = False) -> Quantized:
        """Where to quantize a (rows, width) operand."""

    def fill(self, operand: int, x: Tensor, into: Quantized) -> Quantized:
        self.kernels.quantize(x, into, False)
        return into

    def observe(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        """See a call that ran in 16 bits, before it is `ready`."""
        raise NotImplementedError

    def as_gradient(self, like: Tensor, weight: Quantized, *, values: bool, transposed: bool) -> Quantized:
        """Where to quantize the gradient of the output."""
        return self.target(GRADIENT, like, values=values, transposed=transposed)

    def weight(self, weight: Tensor, *, forward: bool) -> Quantized:
        """With its `values` for the forward pass, or else `transposed`."""
        if self._weight is not None:
            return self._weight
        keep = self.keeps_weight
        into = self.target(WEIGHT, weight, values=keep or forward, transposed=keep or not forward)
        self._weight, self.used = into if keep else None, True
        return self.fill(WEIGHT, weight, into)

    def forget(self) -> None:
        """The weight is about to change, or has."""
        self._weight = None

    @property
    def fuses(self) -> bool:
        """Whether a kernel that produces one of its operands can quantize it alone."""
        return self.ready

    @property
    def quantizes_rows_alone(self) -> bool:
        """Whether any of the weight's rows can be quantized without the other ranks."""
        return True


class Fp8Quantizer(Quantizer):
    has_wide_gradient, ready = False, False

    def __init__(self, kernels: Kernels, scales: Tensor, peaks: Tensor) -> None:
        """`scales` and `peaks` have a value for each operand, and are views of the whole model's."""
        super().__init__(kernels)
        self._scales, self._peaks = scales.unbind(), peaks.unbind()

    def target(self, operand: int, like: Tensor, *, values: bool = True, transposed: bool = False) -> Quantized:
        layouts = _layouts(like, FP8_DTYPES[operand], values, transposed)
        return Quantized(*layouts, self._scales[operand], self._peaks[operand])

    def observe(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        def raise_peak(operand: int, values: Tensor) -> None:
            if values.numel():
                self._peaks[operand].copy_(torch.maximum(self._peaks[operand], values.detach().abs().amax()))

        raise_peak(INPUT, x.to(out.dtype))
        raise_peak(WEIGHT, weight.to(out.dtype))
        if out.requires_grad:
            out.register_hook(lambda grad: raise_peak(GRADIENT, grad))


class Int8Quantizer(Quantizer):
    has_wide_gradient = True

    def target(self, operand: int, like: Tensor, *, values: bool = True, transposed: bool = False) -> Quantized:
        # A weight's transpose is made from its values, which find the scales.
        layouts = _layouts(like, torch.int8, True, transposed and operand == WEIGHT)
        return Quantized(*layouts, like.new_empty(len(like), dtype=torch.float32))

    def fill(self, operand: int, x: Tensor, into: Quantized) -> Quantized:
        if (over_ranks := self.over_outputs if operand == GRADIENT else self.over_inputs) is not None:
            real = x if into.factors is None else x * into.factors
            into.scale.copy_(row_scales(over_ranks(real.abs().amax(1).float())))
        self.kernels.quantize(x, into, over_ranks is None)
        return into

    def as_gradient(self, like: Tensor, weight: Quantized, *, values: bool, transposed: bool) -> Quantized:
        """The input's gradient sums over the outputs, so their scales go into the gradient before it is quantized."""
        return self.target(GRADIENT, like)._replace(factors=weight.scale)

    @property
    def fuses(self) -> bool:
        return self.over_inputs is None and self.over_outputs is None

    @property
    def quantizes_rows_alone(self) -> bool:
        return self.over_inputs is None


def quantized_linear(quantizer: Quantizer, x: Tensor, projection: Projection) -> Tensor:
    """(..., inputs) to (..., outputs)."""
    if torch.compiler.is_compiling():
        return _outside_graph(quantized_linear, quantizer, x, projection)
    if quantizer.ready:
        return _apply(_Project, x, [projection], quantizer)
    out = quantizer.kernels.linear(x, *projection)
    quantizer.observe(x, projection.weight, out)
    return out


def quantized_mlp(
    quantizers: Sequence[Quantizer], x: Tensor, projections: Sequence[Projection], kind: ActivationKind
) -> Tensor:
    """The projections are `up`, any `gate`, and `down`. The activation's kernels write the 8-bit operands."""
    if torch.compiler.is_compiling():
        return _outside_graph(quantized_mlp, quantizers, x, projections, kind)
    return _apply(_Mlp, x, projections, quantizers, kind)


def _outside_graph(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """The scales and the kept weights are state, which a graph cannot hold. A decorator would import the compiler."""
    out: Tensor = torch.compiler.disable(function)(*arguments)
    return out


def _apply(function: Any, x: Tensor, projections: Sequence[Projection], *settings: Any) -> Tensor:
    dtype = matmul_dtype(x)
    parameters = [None if each is None else each.to(dtype).contiguous() for both in projections for each in both]
    with torch.autocast(x.device.type, enabled=False):
        out: Tensor = function.apply(settings, x.to(dtype).reshape(-1, x.shape[-1]).contiguous(), *parameters)
    return out.view(*x.shape[:-1], out.shape[1])


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: tuple[Quantizer], x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        (quantizer,), learns = settings, weight.requires_grad
        narrow = quantizer.fill(INPUT, x, quantizer.target(INPUT, x, transposed=learns))
        ctx.quantizer, ctx.dtype = quantizer, gradient_dtype(weight)
        ctx.save_for_backward(_kept(quantizer, x, narrow) if learns else None, narrow.scale, weight)
        return _forward(quantizer, narrow, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (kept, scale, weight), (_, passes, learns, biased) = ctx.saved_tensors, ctx.needs_input_grad
        grad, back = grad.contiguous(), _Backward(ctx.quantizer, weight, ctx.dtype, grad, passes, learns)
        if passes or (learns and not ctx.quantizer.has_wide_gradient):
            ctx.quantizer.fill(GRADIENT, grad, back.narrow)
        grad_bias = grad.sum(0, dtype=ctx.dtype) if biased else None
        return None, back.of_input(), back.of_weight(grad, kept, scale), grad_bias


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: tuple[Sequence[Quantizer], ActivationKind], x: Tensor, *parameters: Any) -> Tensor:
        ((*firsts, last), kind), weights, biases = settings, parameters[::2], parameters[1::2]
        learns = any(weight.requires_grad for weight in weights[:-1])
        narrow = firsts[0].fill(INPUT, x, firsts[0].target(INPUT, x, transposed=learns))
        up, gate, *_ = [*map(_forward, firsts, [narrow] * 2, weights, biases), None]
        assert up is not None
        hidden = last.target(INPUT, up, transposed=weights[-1].requires_grad)
        last.kernels.activate_quantized(up, gate, kind, hidden)
        ctx.settings, ctx.dtypes = settings, [gradient_dtype(weight) for weight in weights]
        kept = _kept(firsts[0], x, narrow) if learns else None
        ctx.save_for_backward(kept, narrow.scale, hidden.transposed, hidden.scale, up, gate, *weights)
        return _forward(last, hidden, weights[-1], biases[-1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kept, scale, hidden, hidden_scale, up, gate, *weights = ctx.saved_tensors
        ((*firsts, last), kind), grad, (_, passes, *needs) = ctx.settings, grad.contiguous(), ctx.needs_input_grad
        learning, biased = needs[::2], needs[1::2]
        down = _Backward(last, weights[-1], ctx.dtypes[-1], grad, True, learning[-1])
        last.fill(GRADIENT, grad, down.narrow)
        if learning[-1] and last.has_wide_gradient:
            hidden = last.kernels.activate(up, gate, kind)
        of_down = down.of_weight(grad, hidden, hidden_scale), grad.sum(0, dtype=down.dtype) if biased[-1] else None

        ins = [_Backward(firsts[n], weights[n], ctx.dtypes[n], up, passes, learning[n]) for n in range(len(firsts))]
        wanted = any(biased[:-1]) or (any(learning[:-1]) and last.has_wide_gradient)
        targets, grad_x, grads = [each.narrow for each in ins], None, list[Tensor | None]()
        wide = last.kernels.activate_backward_quantized(down.of_input(), up, gate, kind, targets, wanted)
        for n, each in enumerate(ins):
            grad_x = each.of_input(onto=grad_x)
            grads += each.of_weight(wide[n] if wide else None, kept, scale), None
            grads[-1] = wide[n].sum(0, dtype=each.dtype) if biased[n] else None
        return None, grad_x, *grads, *of_down


class _Backward:
    """One projection's two matmuls, from the gradient of its output once that has been written to `narrow`."""

    def __init__(
        self, quantizer: Quantizer, weight: Tensor, dtype: torch.dtype, like: Tensor, passes: bool, learns: bool
    ) -> None:
        self._quantizer, self._wide, self.dtype, self._passes, self._learns = quantizer, weight, dtype, passes, learns
        self._weight = quantizer.weight(weight, forward=False)
        self.narrow = quantizer.as_gradient(like, self._weight, values=passes or not learns, transposed=learns)

    def of_input(self, onto: Tensor | None = None) -> Tensor | None:
        if not self._passes:
            return None
        narrow, weight = self.narrow, self._weight
        assert narrow.values is not None and weight.transposed is not None
        out = self._wide.new_empty(len(narrow.values), len(weight.transposed)) if onto is None else onto
        scale = weight.scale if narrow.factors is None else None
        multiply = self._quantizer.kernels.scaled_matmul
        multiply(narrow.values, narrow.scale, weight.transposed, scale, None, out, onto is not None)
        return out

    def of_weight(self, grad: Tensor | None, kept: Tensor, scale: Tensor) -> Tensor | None:
        if not self._learns:
            return None
        kernels, out = self._quantizer.kernels, torch.empty_like(self._wide, dtype=self.dtype)
        if self.narrow.transposed is not None:
            kernels.scaled_matmul(self.narrow.transposed, self.narrow.scale, kept, scale, None, out)
        elif grad is not None:
            kernels.matmul(grad.T, kept, out)
        return out


def _forward(quantizer: Quantizer, x: Quantized, weight: Tensor, bias: Tensor | None) -> Tensor:
    narrow = quantizer.weight(weight, forward=True)
    assert x.values is not None and narrow.values is not None
    out = weight.new_empty(len(x.values), len(weight))
    quantizer.kernels.scaled_matmul(x.values, x.scale, narrow.values, narrow.scale, bias, out)
    return out


def _kept(quantizer: Quantizer, x: Tensor, narrow: Quantized) -> Tensor | None:
    """What the weight's gradient needs of the input."""
    return x if quantizer.has_wide_gradient else narrow.transposed


def _layouts(like: Tensor, dtype: torch.dtype, values: bool, transposed: bool) -> tuple[Tensor | None, Tensor | None]:
    return (
        like.new_empty(like.shape, dtype=dtype) if values else None,
        like.new_empty(like.shape[::-1], dtype=dtype) if transposed else None,
    )
