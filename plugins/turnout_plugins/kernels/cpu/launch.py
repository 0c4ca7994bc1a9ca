"""Each op's CPU kernel: its arguments and outputs, in the order of its struct in csrc/cpu."""

from array import array
from collections.abc import Collection
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from turnout.api import IGNORE, rotary_angles
from turnout_plugins.kernels import activation, adamw, attention, cross_entropy, linear, norm, rope
from turnout_plugins.kernels.cpu.library import Library, address

Maybe = Tensor | None

_FP32, _INT64 = (torch.empty(0, dtype=dtype) for dtype in (torch.float32, torch.int64))


def register(library: Library, tile_dtypes: Collection[torch.dtype]) -> None:
    """Make the ops run on this library. Products in other dtypes than these stay with PyTorch."""
    _register_norm(library)
    _register_activation(library)
    _register_rope(library)
    _register_products(library, tile_dtypes)
    _register_attention(library)
    _register_cross_entropy(library)
    _register_adamw(library)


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


def _register_norm(library: Library) -> None:
    @norm.add_norm.kernel("cpu")
    def _forward(*arguments: Any) -> None:
        x, branch, bias, keys, positions, site, rate, gain, shift, eps, rms, _, stream, normed, stats = arguments
        tensors, like = (x, branch, bias, gain, shift, stream, normed, stats), branch if x is None else x
        _require_shape(like.shape, branch)
        _require_shape((like.shape[-1],), bias, gain, shift)
        library.call("add_norm", *tensors, *_dropout(like, keys, positions, site, rate), *_rows(like), rms, float(eps))

    @norm.add_norm_backward.kernel("cpu")
    def _backward(*arguments: Any) -> None:
        grad_stream, grad_normed, stream, stats, _, keys, positions, site, rate, gain, _, rms, _, _, *grads = arguments
        tensors = (grad_stream, grad_normed, stream, gain, stats, *grads)
        like = grad_normed if grad_stream is None else grad_stream
        library.call("add_norm_backward", *tensors, *_dropout(like, keys, positions, site, rate), *_rows(like), rms)


def _register_activation(library: Library) -> None:
    @activation.activate.kernel("cpu")
    def _forward(up: Tensor, gate: Maybe, bias: Maybe, tanh: bool, hidden: Tensor) -> None:
        _require_one_dtype(up, gate)
        _require_shape(up.shape, gate)
        _require_shape((up.shape[-1],), bias)
        library.call("activate", up, gate, bias, hidden, *_rows(up), tanh, None, None, None)

    @activation.activate_backward.kernel("cpu")
    def _backward(
        grad: Tensor, up: Tensor, gate: Maybe, bias: Maybe, tanh: bool, hidden: Tensor, *grads: Maybe
    ) -> None:
        _require_one_dtype(up, gate, grad)
        library.call("activate_backward", up, gate, bias, hidden, *_rows(up), tanh, grad, *grads)


@lru_cache(maxsize=4)
def _rotary_table(positions: int, head_dim: int, theta: float) -> Tensor:
    angles = rotary_angles(torch.arange(positions), head_dim, theta)
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def _register_rope(library: Library) -> None:
    @rope.rope.kernel("cpu")
    def _turn(qkv: Tensor, positions: Tensor, theta: float, inverse: bool, out: Tensor) -> None:
        batch, length, *heads = qkv.shape
        indices = positions.numpy()
        if positions.shape != (batch, length) or positions.dtype != torch.int64 or indices.min(initial=0) < 0:
            raise ValueError("rope takes one int64 position for each token, and none below 0")
        table = _rotary_table(1 << int(indices.max(initial=0)).bit_length(), heads[-1], theta)
        library.call("rope", qkv, out, positions, table, batch * length, *heads, inverse)


def _matrix(x: Tensor) -> tuple[int, int, int]:
    # The stride of an axis of one element means nothing, and `contiguous` leaves it as it finds it.
    strides = [1 if size == 1 else stride for size, stride in zip(x.shape, x.stride(), strict=True)]
    if 1 not in strides and x.numel():
        raise ValueError("the CPU's product takes matrices whose rows or columns are dense")
    return address(x), *strides  # type: ignore[return-value]


def _register_products(library: Library, tile_dtypes: Collection[torch.dtype]) -> None:
    @linear.product_into.kernel("cpu", tile_dtypes)
    def multiply(left: Tensor, right: Tensor, out: Tensor, accumulate: bool, _: None = None) -> None:
        _require_one_dtype(left, right)
        (rows, depth), (inner, columns) = left.shape, right.shape
        if accumulate or left.dtype == torch.float32:
            _require_one_dtype(_FP32, out)
        if depth != inner or out.shape != (rows, columns):
            raise ValueError(f"cannot multiply {tuple(left.shape)} by {tuple(right.shape)} into {tuple(out.shape)}")
        library.call("product", *_matrix(left), *_matrix(right), None, out, rows, columns, depth, accumulate)

    @linear.product.kernel("cpu", tile_dtypes)
    def _product(left: Tensor, right: Tensor, _: torch.dtype, out: Tensor) -> None:
        multiply(left, right, out, False)

    @linear.linear.kernel("cpu", tile_dtypes)
    def _linear(x: Tensor, weight: Tensor, bias: Maybe, out: Tensor) -> None:
        library.call("linear", x, weight, bias, out, *_linear_sizes(x, weight, bias))

    @linear.linear_backward.kernel("cpu", tile_dtypes)
    def _backward(grad: Tensor, x: Tensor, weight: Tensor, bias: Maybe, _: torch.dtype, *grads: Maybe) -> None:
        _require_one_dtype(grad, x)
        library.call("linear_backward", grad, x, weight, *grads, *_linear_sizes(x, weight, bias))


def _linear_sizes(x: Tensor, weight: Tensor, bias: Maybe) -> tuple[int, int, int]:
    outputs, inputs = weight.shape
    if x.shape[-1] != inputs or x.dtype != weight.dtype or (bias is not None and bias.numel() != outputs):
        raise ValueError(f"a {weight.dtype} weight of {outputs} x {inputs} does not fit its input or its bias")
    return x.numel() // inputs, inputs, outputs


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


def _register_attention(library: Library) -> None:
    def problem(out: Tensor, lse: Tensor, offset: int, starts: Maybe, keys: int, kv_heads: int) -> tuple[Any, ...]:
        batch, queries, heads, head_dim = out.shape
        if heads % kv_heads or (starts is not None and (starts.shape, starts.dtype) != ((batch, queries), torch.int64)):
            raise ValueError("attention takes whole groups of heads, and one int64 start for each query")
        group = heads // kv_heads
        return *_heads(out, group), lse, starts, offset, batch, queries, keys, kv_heads, group, head_dim

    @attention.attention.kernel("cpu")
    def _forward(
        query: Tensor, key: Tensor, value: Tensor, offset: int, starts: Maybe, out: Tensor, lse: Tensor
    ) -> None:
        _require_one_dtype(query, key, value)
        _require_shape((query.shape[0], *key.shape[1:3], query.shape[3]), key, value)
        library.call("attention", *_separate(query, key, value), *problem(out, lse, offset, starts, *key.shape[1:3]))

    @attention.attention_backward.kernel("cpu")
    def _backward(*arguments: Any) -> None:
        grad, query, key, value, out, lse, offset, starts, *grads = arguments
        _require_one_dtype(grad, query, key, value, out)
        forward = (*_separate(query, key, value), *problem(out, lse, offset, starts, *key.shape[1:3]))
        library.call("attention_backward", *forward, *_heads(grad, query.shape[2] // key.shape[2]), *_separate(*grads))

    @attention.packed_attention.kernel("cpu")
    def _packed_forward(qkv: Tensor, offset: int, starts: Maybe, out: Tensor, lse: Tensor) -> None:
        library.call("attention", *_packed(qkv), *problem(out, lse, offset, starts, *qkv.shape[1:3]))

    @attention.packed_attention_backward.kernel("cpu")
    def _packed_backward(*arguments: Any) -> None:
        grad, qkv, out, lse, offset, starts, grad_qkv = arguments
        _require_one_dtype(grad, qkv, out)
        forward = (*_packed(qkv), *problem(out, lse, offset, starts, *qkv.shape[1:3]))
        library.call("attention_backward", *forward, *_heads(grad, qkv.shape[3] - 2), *_packed(grad_qkv))


def _register_cross_entropy(library: Library) -> None:
    @cross_entropy.cross_entropy.kernel("cpu")
    def _score(logits: Tensor, size: int, labels: Maybe, first_id: int, lse: Maybe, grad: Maybe, out: Tensor) -> None:
        rows, columns = logits.shape
        if size > columns or (labels is not None and (labels.shape, labels.dtype) != ((rows,), torch.int64)):
            raise ValueError("cross-entropy takes one int64 label for each row, and a size within the logits")
        _require_one_dtype(out, lse, grad)
        library.call("cross_entropy", logits, out, rows, columns, size, labels, first_id, IGNORE, lse, grad)

    @cross_entropy.logsumexp.kernel("cpu")
    def _logsumexp(logits: Tensor, size: int, out: Tensor) -> None:
        _score(logits, size, None, 0, None, None, out)


def _register_adamw(library: Library) -> None:
    @adamw.adamw.kernel("cpu")
    def _update(*arguments: Any) -> None:
        values, grads, first, second, steps, *options, divisor, skip, _ = arguments
        if skip:
            return
        table = array("q")
        for tensors in zip(values, grads, first, second, steps, strict=True):
            size = tensors[0].numel()
            if tensors[1].numel() != size or any(x.dtype != torch.float32 or not x.is_contiguous() for x in tensors):
                raise ValueError("AdamW takes contiguous fp32 tensors, and gradients of their weights' sizes")
            table.extend((*map(Tensor.data_ptr, tensors), size))
        library.call("adamw", table.buffer_info()[0], len(values), *map(float, options), float(divisor))
