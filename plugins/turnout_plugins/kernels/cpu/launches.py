"""Each op's CPU kernel: its arguments and outputs, in the order of its struct in csrc/cpu."""

from array import array
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, cast

import torch
from torch import Tensor

from turnout.api import IGNORE
from turnout_plugins.kernels import activation, adamw, attention, cross_entropy, linear, norm, rope
from turnout_plugins.kernels.adamw import Tensors
from turnout_plugins.kernels.attention import Attended
from turnout_plugins.kernels.cpu.experts import ExpertLaunches
from turnout_plugins.kernels.cpu.library import Library, address
from turnout_plugins.kernels.cpu.quantized import QuantizedLaunches
from turnout_plugins.kernels.norm import Four, Maybe
from turnout_plugins.kernels.op import implement

_FP32, _INT64 = (torch.empty(0, dtype=dtype) for dtype in (torch.float32, torch.int64))


@dataclass(frozen=True)
class Launches:
    """A method takes the outputs to fill, and then its op's arguments."""

    library: Library

    def register(self, device: torch.library.Library) -> None:
        implement(device, norm.add_norm, self.add_norm)
        implement(device, norm.add_norm_backward, self.add_norm_backward)
        implement(device, activation.activate, self.activate)
        implement(device, activation.activate_backward, self.activate_backward)
        implement(device, rope.rope, self.rope)
        implement(device, linear.matmul, self.matmul)
        implement(device, linear.linear, self.linear)
        implement(device, linear.linear_backward, self.linear_backward)
        implement(device, attention.attention, self.attention)
        implement(device, attention.attention_backward, self.attention_backward)
        implement(device, attention.packed_attention, self.packed_attention)
        implement(device, attention.packed_attention_backward, self.packed_attention_backward)
        implement(device, cross_entropy.cross_entropy, self.cross_entropy)
        implement(device, adamw.adamw, self.adamw)
        ExpertLaunches(self.library).register(device)
        QuantizedLaunches(self.library).register(device)

    # fmt: off
    def add_norm(
        self, out: Four, /, x: Maybe, branch: Maybe, keys: Maybe, positions: Maybe, site: Maybe, rate: float,
        gain: Maybe, shift: Maybe, eps: float, rms: bool, dtype: torch.dtype, center: bool,
    ) -> None:
        like = cast(Tensor, branch if x is None else x)
        _require_shape(like.shape, branch)
        _require_shape((like.shape[-1],), gain, shift)
        dropout = _dropout(like, keys, positions, site, rate)
        self.library.call("add_norm", x, branch, gain, shift, *out[:3], *dropout, *_rows(like), rms, eps)

    def add_norm_backward(
        self, out: Four, /, grad_stream: Maybe, grad_normed: Maybe, source: Maybe, stats: Maybe, keys: Maybe,
        positions: Maybe, site: Maybe, rate: float, gain: Maybe, shift: Maybe, rms: bool, x_dtype: torch.dtype | None,
        branch_dtype: torch.dtype | None,
    ) -> None:
        like, inputs = cast(Tensor, grad_normed if grad_stream is None else grad_stream), (source, gain, stats)
        dropout = _dropout(like, keys, positions, site, rate)
        self.library.call("add_norm_backward", grad_stream, grad_normed, *inputs, *out, *dropout, *_rows(like), rms)

    def activate_backward(
        self, _: None, /, grad: Tensor, up: Tensor, gate: Maybe, bias: Maybe, kind: int, hidden: Maybe,
        grad_up: Tensor, grad_gate: Maybe, grad_bias: Maybe,
    ) -> None:
        _require_one_dtype(up, gate, grad)
        grads = grad, grad_up, grad_gate, grad_bias
        self.library.call("activate_backward", up, gate, bias, hidden, *_rows(up), kind, *grads)
    # fmt: on

    def activate(self, hidden: Tensor, /, up: Tensor, gate: Maybe, bias: Maybe, kind: int) -> None:
        activation.require_gate(gate, kind)
        _require_one_dtype(up, gate)
        _require_shape(up.shape, gate)
        _require_shape((up.shape[-1],), bias)
        self.library.call("activate", up, gate, bias, hidden, *_rows(up), kind, None, None, None, None)

    def rope(
        self, out: Tensor, /, x: Tensor, positions: Tensor, frequencies: Tensor, magnitude: float, inverse: bool
    ) -> None:
        batch, length, heads, *members, head_dim = x.shape
        indices = positions.numpy()
        if positions.shape != (batch, length) or positions.dtype != torch.int64 or indices.min(initial=0) < 0:
            raise ValueError("rope takes one int64 position for each token, and none below 0")
        if head_dim < 2 * (pairs := len(frequencies)):
            raise ValueError(f"rope cannot rotate {pairs} pairs of features in heads of {head_dim}")
        table = _rotary_table(1 << int(indices.max(initial=0)).bit_length(), tuple(frequencies.tolist()), magnitude)
        sizes = batch * length, heads, *(members or [1]), head_dim, pairs
        self.library.call("rope", x, out, positions, table, *sizes, inverse)

    def matmul(self, _: None, /, left: Tensor, right: Tensor, out: Tensor, add: bool) -> None:
        _require_one_dtype(left, right)
        (rows, depth), (inner, columns) = left.shape, right.shape
        if left.dtype == torch.float32:
            _require_one_dtype(_FP32, out)
        if depth != inner or out.shape != (rows, columns):
            raise ValueError(f"cannot multiply {tuple(left.shape)} by {tuple(right.shape)} into {tuple(out.shape)}")
        self.library.call("matmul", *_matrix(left), *_matrix(right), None, out, rows, columns, depth, add)

    def linear(self, out: Tensor, /, x: Tensor, weight: Tensor, bias: Maybe) -> None:
        outputs, inputs = weight.shape
        if x.shape[-1] != inputs or x.dtype != weight.dtype or (bias is not None and bias.numel() != outputs):
            raise ValueError(f"a {weight.dtype} weight of {outputs} x {inputs} does not fit its input or its bias")
        self.library.call("linear", x, weight, bias, out, x.numel() // inputs, inputs, outputs)

    def linear_backward(
        self,
        out: tuple[Maybe, Maybe, Maybe],
        /,
        grad: Tensor,
        x: Maybe,
        weight: Maybe,
        biased: bool,
        dtype: torch.dtype,
    ) -> None:
        _require_one_dtype(grad, x, weight)
        rows, outputs = _rows(grad)
        inputs = x.shape[-1] if x is not None else weight.shape[1] if weight is not None else 0
        self.library.call("linear_backward", grad, x, weight, *out, rows, inputs, outputs)

    def attention(
        self, out: Attended, /, query: Tensor, key: Tensor, value: Tensor, offset: int, starts: Maybe
    ) -> None:
        _require_one_dtype(query, key, value)
        _require_shape((query.shape[0], *key.shape[1:3], query.shape[3]), key, value)
        self.library.call("attention", *_separate(query, key, value), *_problem(*out, offset, starts, key))

    def attention_backward(
        self,
        grads: tuple[Tensor, Tensor, Tensor],
        /,
        grad: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor,
        lse: Tensor,
        offset: int,
        starts: Maybe,
    ) -> None:
        _require_one_dtype(grad, query, key, value, out)
        forward = (*_separate(query, key, value), *_problem(out, lse, offset, starts, key))
        group = query.shape[2] // key.shape[2]
        self.library.call("attention_backward", *forward, *_heads(grad, group), *_separate(*grads))

    def packed_attention(self, out: Attended, /, qkv: Tensor, offset: int, starts: Maybe) -> None:
        self.library.call("attention", *_packed(qkv), *_problem(*out, offset, starts, qkv))

    def packed_attention_backward(
        self, grad_qkv: Tensor, /, grad: Tensor, qkv: Tensor, out: Tensor, lse: Tensor, offset: int, starts: Maybe
    ) -> None:
        _require_one_dtype(grad, qkv, out)
        forward = (*_packed(qkv), *_problem(out, lse, offset, starts, qkv))
        self.library.call("attention_backward", *forward, *_heads(grad, qkv.shape[3] - 2), *_packed(grad_qkv))

    def cross_entropy(
        self,
        out: Tensor,
        /,
        logits: Tensor,
        size: int,
        cap: float,
        labels: Maybe,
        first_id: int,
        lse: Maybe,
        grad: Maybe,
    ) -> None:
        rows, columns = logits.shape
        if size > columns or (labels is not None and (labels.shape, labels.dtype) != ((rows,), torch.int64)):
            raise ValueError("cross-entropy takes one int64 label for each row, and a size within the logits")
        _require_one_dtype(out, lse, grad)
        self.library.call("cross_entropy", logits, out, rows, columns, size, labels, first_id, IGNORE, lse, grad, cap)

    def adamw(
        self,
        _: None,
        /,
        values: Tensors,
        grads: Tensors,
        first: Tensors,
        second: Tensors,
        steps: Tensors,
        rates: list[float],
        divisor: Tensor,
        skip: Tensor,
    ) -> None:
        if skip:
            return
        entries = array("q")
        for tensors in zip(values, grads, first, second, steps, strict=True):
            size = tensors[0].numel()
            if tensors[1].numel() != size or any(x.dtype != torch.float32 or not x.is_contiguous() for x in tensors):
                raise ValueError("AdamW takes contiguous fp32 tensors, and gradients of their weights' sizes")
            entries.extend((*map(Tensor.data_ptr, tensors), size))
        self.library.call("adamw", entries.buffer_info()[0], len(values), *rates, float(divisor))


def _rows(x: Tensor) -> tuple[int, int]:
    return x.numel() // x.shape[-1], x.shape[-1]


def _require_shape(shape: tuple[int, ...], *tensors: Maybe) -> None:
    """Kernels do not broadcast, and would read past a smaller tensor."""
    for tensor in tensors:
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"expected a tensor of shape {tuple(shape)}, and got {tuple(tensor.shape)}")


def _require_one_dtype(first: Tensor, *others: Maybe) -> None:
    for other in others:
        if other is not None and other.dtype != first.dtype:
            raise TypeError(f"expected tensors of one dtype, and got {first.dtype} and {other.dtype}")


def _dropout(like: Tensor, keys: Maybe, positions: Maybe, site: Maybe, rate: float) -> tuple[Any, ...]:
    if keys is None or positions is None or site is None:
        return None, None, None, 0, 0.0
    _require_shape(like.shape[:1], keys)
    _require_shape(like.shape[:-1], positions)
    _require_one_dtype(_INT64, keys, positions, site)
    return keys, positions, site, positions.shape[-1], float(rate)


@lru_cache(maxsize=8)
def _rotary_table(positions: int, frequencies: tuple[float, ...], magnitude: float) -> Tensor:
    angles = torch.arange(positions)[:, None] * torch.tensor(frequencies, dtype=torch.float32)
    return magnitude * torch.cat([angles.cos(), angles.sin()], dim=-1)


def _matrix(x: Tensor) -> tuple[int, int, int]:
    # The stride of an axis of one element means nothing, and `contiguous` leaves it as it finds it.
    strides = [1 if size == 1 else stride for size, stride in zip(x.shape, x.stride(), strict=True)]
    if 1 not in strides and x.numel():
        raise ValueError("the CPU's matmul takes matrices whose rows or columns are dense")
    return address(x), *strides  # type: ignore[return-value]


def _heads(x: Tensor, group: int) -> tuple[int, ...]:
    """A (batch, tokens, heads, head_dim) tensor as `Heads`, with `group` members for each key head."""
    batch, token, head, feature = x.stride()
    if feature != 1 and x.shape[3] > 1:
        raise ValueError("attention takes tensors whose last axis is dense")
    return address(x), batch, token, head * group, head


def _separate(query: Tensor, key: Tensor, value: Tensor) -> tuple[int, ...]:
    group = query.shape[2] // key.shape[2]
    return *_heads(query, group), *_heads(key, 1), *_heads(value, 1)


def _packed(qkv: Tensor) -> tuple[int, ...]:
    """The queries, keys and values in a packed projection, without the cost of making views."""
    *strides, feature = qkv.stride()
    if feature != 1 and qkv.shape[4] > 1:
        raise ValueError("attention takes tensors whose last axis is dense")
    start, member, group = address(qkv), strides[3] * qkv.element_size(), qkv.shape[3] - 2
    return start, *strides, start + group * member, *strides, start + (group + 1) * member, *strides


def _problem(out: Tensor, lse: Tensor, offset: int, starts: Maybe, key: Tensor) -> tuple[Any, ...]:
    (batch, queries, heads, head_dim), (_, keys, kv_heads, *_) = out.shape, key.shape
    if heads % kv_heads or (starts is not None and (starts.shape, starts.dtype) != ((batch, queries), torch.int64)):
        raise ValueError("attention takes whole groups of heads, and one int64 start for each query")
    group = heads // kv_heads
    return *_heads(out, group), lse, starts, offset, batch, queries, keys, kv_heads, group, head_dim
