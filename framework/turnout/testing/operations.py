"""Calls of each operation of `Kernels`, at odd sizes and with each of its variants."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any, get_args

import torch
from torch import Tensor

from turnout.base.hardware import find_device
from turnout.contracts.attention import Attention
from turnout.contracts.batch import IGNORE, Context, Mask
from turnout.contracts.loss import Head
from turnout.contracts.shape import GATED
from turnout.model.functions import widen
from turnout.model.kernels import (
    REFERENCE,
    ActivationKind,
    AdamRates,
    AdamState,
    DropoutSite,
    Kernels,
    NormWeights,
    Projection,
)
from turnout.model.layers import Rotary
from turnout.model.quantized import Quantized
from turnout.model.routing import ExpertWeights, Groups, Scoring
from turnout.testing.fixtures import noise, small_shape

_BATCH, _LENGTH, _WIDTH, _HIDDEN, _HEAD = 3, 13, 37, 45, 24
_EXPERTS = 7
_YARN = {"type": "yarn", "factor": 4.0, "original_length": 16}

Calls = Iterator[tuple[str, Any]]
"""What each call is called in a message, and the tensor or tensors that it gave."""


@dataclass
class Inputs:
    """Makes tensors that have the same values in every dtype and layout, and remembers them."""

    device: torch.device
    rounding: torch.dtype
    """The dtype that the values fit in."""
    dtype: torch.dtype
    stream: torch.dtype
    """That of the residual stream and of stored weights, which under autocast is wider."""
    strided: bool = False
    made: list[Tensor] = field(default_factory=list)
    originals: list[Tensor] = field(default_factory=list)

    def __call__(self, *sizes: int, wide: bool = False, scale: float = 1.0) -> Tensor:
        values = (noise(*sizes, seed=sum(sizes) + len(self.made)) * scale).to(self.rounding)
        values = values.to(self.device, self.stream if wide else self.dtype)
        if self.strided and len(sizes) > 2:
            values = values.transpose(0, 1).contiguous().transpose(0, 1)
        self.originals.append(values.clone())
        self.made.append(values.requires_grad_())
        return values

    def rows(self, width: int = _WIDTH, *, wide: bool = False) -> Tensor:
        return self(_BATCH, _LENGTH, width, wide=wide)

    def projection(self, inputs: int, outputs: int, bias: bool) -> Projection:
        return Projection(self(outputs, inputs, wide=True, scale=0.2), self(outputs, wide=True) if bias else None)

    def norms(self, width: int = _WIDTH) -> Iterator[tuple[str, NormWeights]]:
        for name, shift, rms in (
            ("LayerNorm", True, False),
            ("LayerNorm without bias", False, False),
            ("RMSNorm", False, True),
        ):
            yield name, NormWeights(self(width, wide=True), self(width, wide=True) if shift else None, 0.05, rms)

    @property
    def context(self) -> Context:
        """Its positions differ from row to row, and do not start at 0."""
        positions = (torch.arange(_LENGTH) + 5 * torch.arange(1, _BATCH + 1)[:, None]).to(self.device)
        return Context(positions, positions, Mask(), self.dtype)

    @property
    def site(self) -> DropoutSite:
        keys = 2**32 - 1 - 12345 * torch.arange(_BATCH, device=self.device)
        return DropoutSite(keys, self.context.positions, torch.tensor(3, device=self.device), 0.25)


def _linear(kernels: Kernels, make: Inputs) -> Calls:
    for bias in (True, False):
        yield f"bias={bias}", kernels.linear(make.rows(wide=True), *make.projection(_WIDTH, _HIDDEN, bias))


def _norm(kernels: Kernels, make: Inputs) -> Calls:
    for name, norm in make.norms():
        yield name, kernels.norm(make.rows(wide=True), norm)


def _dropout(kernels: Kernels, make: Inputs) -> Calls:
    yield "the mask of dropout_mask", kernels.dropout(make.rows(), make.site)


def _add(kernels: Kernels, make: Inputs) -> Calls:
    for name, site in (("no dropout", None), ("dropout", make.site)):
        yield name, kernels.add(make.rows(wide=True), make.rows(), site)


def _add_norm(kernels: Kernels, make: Inputs) -> Calls:
    for name, norm in make.norms():
        yield f"{name}, no branch", kernels.add_norm(make.rows(wide=True), None, None, norm, make.dtype)
        yield f"{name}, dropout", kernels.add_norm(make.rows(wide=True), make.rows(), make.site, norm, make.dtype)


def _activate(kernels: Kernels, make: Inputs) -> Calls:
    for kind in get_args(ActivationKind):
        yield kind, kernels.activate(make.rows(), make.rows() if kind in GATED else None, kind)


def _mlp(kernels: Kernels, make: Inputs) -> Calls:
    for kind, bias in product(get_args(ActivationKind), (True, False)):
        up, down = make.projection(_WIDTH, _HIDDEN, bias), make.projection(_HIDDEN, _WIDTH, bias)
        gate = make.projection(_WIDTH, _HIDDEN, bias) if kind in GATED else None
        yield f"{kind}, bias={bias}", kernels.mlp(make.rows(wide=True), up, gate, down, kind)


def _route(kernels: Kernels, make: Inputs) -> Calls:
    for scoring, renormalize, biased in product(get_args(Scoring), (True, False), (True, False)):
        # Rounded logits would have ties, which a bias could break either way.
        logits = widen(make.rows(_EXPERTS)) + noise(_BATCH, _LENGTH, _EXPERTS).to(make.device)
        bias = make(_EXPERTS, wide=True, scale=0.2).detach() if biased else None
        yield (
            f"{scoring}, renormalize={renormalize}, bias={biased}",
            kernels.route(logits, 3, scoring, renormalize, bias),
        )


def _chosen(make: Inputs) -> Tensor:
    """Three experts for each token. The first expert and the last get none."""
    return (1 + noise(_LENGTH, _EXPERTS - 2).argsort()[:, :3]).to(make.device)


def _groups(make: Inputs) -> Groups:
    return REFERENCE.group(_chosen(make), _EXPERTS)


def _weights(make: Inputs) -> Iterator[tuple[str, Tensor | None]]:
    yield "no weights", None
    yield "weights", make(_LENGTH, 3, wide=True)


def _group(kernels: Kernels, make: Inputs) -> Calls:
    yield "experts without tokens", kernels.group(_chosen(make), _EXPERTS)


def _gather_rows(kernels: Kernels, make: Inputs) -> Calls:
    yield "three experts a token", kernels.gather_rows(make(_LENGTH, _WIDTH, wide=True), _groups(make))


def _grouped_linear(kernels: Kernels, make: Inputs) -> Calls:
    rows, weight = make(3 * _LENGTH, _WIDTH), make(_EXPERTS, _HIDDEN, _WIDTH, wide=True, scale=0.2)
    yield "experts without tokens", kernels.grouped_linear(rows, weight, _groups(make).ends)


def _combine_rows(kernels: Kernels, make: Inputs) -> Calls:
    for name, weights in _weights(make):
        yield name, kernels.combine_rows(make(3 * _LENGTH, _WIDTH), weights, _groups(make))


def _experts(kernels: Kernels, make: Inputs) -> Calls:
    for kind in get_args(ActivationKind):
        up, gate, down = (
            make(_EXPERTS, *sizes, wide=True, scale=0.2) for sizes in [(_HIDDEN, _WIDTH)] * 2 + [(_WIDTH, _HIDDEN)]
        )
        matrices = ExpertWeights(up, gate if kind in GATED else None, down)
        for name, weights in _weights(make):
            x = make(_LENGTH, _WIDTH, wide=True)
            yield f"{kind}, {name}", kernels.experts(x, weights, _groups(make), matrices, kind)


def _rotations(make: Inputs) -> Iterator[tuple[str, Any]]:
    for settings in ({"rope_theta": 500.0}, {"rope_fraction": 0.5, "rope_scaling": _YARN}):
        rotary = Rotary(small_shape(d_model=4 * _HEAD, positions="rope", **settings)).to(make.device)
        yield f"positions that do not start at 0, {settings}", rotary.rotation(make.context)


def _rope(kernels: Kernels, make: Inputs) -> Calls:
    for name, rotation in _rotations(make):
        yield name, kernels.rope(make(_BATCH, _LENGTH, 3, _HEAD), rotation)


def _normed_heads(kernels: Kernels, make: Inputs) -> Calls:
    for positions, rotation in (("no rotation", None), *_rotations(make)):
        for (name, query), (_, key) in zip(make.norms(_HEAD), make.norms(_HEAD), strict=True):
            yield f"{name}, {positions}", kernels.normed_heads(make(_BATCH, _LENGTH, 2, 5, _HEAD), query, key, rotation)


def _self_attention(kernels: Kernels, make: Inputs) -> Calls:
    attention = Attention(kernels.attention_backend(), 0)
    for name, rotation in (("no rotation", None), *_rotations(make)):
        yield name, kernels.self_attention(make(_BATCH, _LENGTH, 2, 5, _HEAD), rotation, attention, make.context)


def _attention_backend(kernels: Kernels, make: Inputs) -> Calls:
    backend, index = kernels.attention_backend(), torch.arange(_LENGTH, device=make.device)
    starts = torch.stack([index // length * length for length in (3, 5, _LENGTH)])
    masks = {
        "a causal mask": (Mask(), _LENGTH),
        "document masks": (Mask(starts=starts), _LENGTH),
        "a window": (Mask(starts=starts, window=4), _LENGTH),
        "more keys than queries": (Mask(offset=6), _LENGTH + 6),
    }
    for name, (mask, keys) in masks.items():
        query, key, value = make(_BATCH, _LENGTH, 6, _HEAD), make(_BATCH, keys, 2, _HEAD), make(_BATCH, keys, 2, _HEAD)
        served = backend.serve(mask, query)
        yield name, backend.attend(query, key, value, served)
        yield f"the logsumexp under {name}", backend.forward(query.detach(), key.detach(), value.detach(), served)[1]
    yield "a packed projection", backend.attend_packed(make(_BATCH, _LENGTH, 2, 5, _HEAD), Mask(starts=starts))


def _matmul(kernels: Kernels, make: Inputs) -> Calls:
    for add, wide in ((False, False), (False, True), (True, True)):
        left, right, out = make(_WIDTH, _LENGTH).detach().T, make(_WIDTH, _HIDDEN).detach(), make(_LENGTH, _HIDDEN)
        out = out.detach().to(torch.promote_types(out.dtype, torch.float32) if wide else out.dtype, copy=True)
        with torch.autocast(make.device.type, enabled=False):
            kernels.matmul(left, right, out, add=add)
        yield f"add={add}", out


def _targets(like: Tensor, *dtypes: torch.dtype) -> Iterator[Quantized]:
    """For int8, and for those of the other dtypes that a GPU multiplies."""
    lacking = like.is_cuda and "fp8" not in find_device("cuda").matmuls
    for dtype in (torch.int8, *(() if lacking else dtypes)):
        scale = torch.full(like.shape[:1] if dtype == torch.int8 else (), 2.0**-4, device=like.device)
        yield Quantized(torch.empty_like(like, dtype=dtype), None, scale)


def _restored(into: Quantized) -> Tensor:
    assert into.values is not None
    return into.values.float() * into.scale.view(-1, 1)


def _quantize(kernels: Kernels, make: Inputs) -> Calls:
    x = make(_LENGTH, _WIDTH).detach()
    for into in _targets(x, torch.float8_e4m3fn, torch.float8_e5m2):
        transposed, own = x.new_empty(x.shape[::-1], dtype=into.dtype), into.dtype == torch.int8
        kernels.quantize(x, into._replace(transposed=transposed), own)
        yield str(into.dtype), (_restored(into), transposed.float())


def _scaled_matmul(kernels: Kernels, make: Inputs) -> Calls:
    operands = make(_LENGTH, _WIDTH).detach(), make(_HIDDEN, _WIDTH).detach()
    for left, right in zip(*(_targets(each, torch.float8_e4m3fn) for each in operands), strict=True):
        for operand, into in zip(operands, (left, right), strict=True):
            REFERENCE.quantize(operand, into, False)
        assert left.values is not None and right.values is not None
        for add, bias in ((False, make(_HIDDEN).detach()), (True, None)):
            out = make(_LENGTH, _HIDDEN).detach().clone()
            kernels.scaled_matmul(left.values, left.scale, right.values, right.scale, bias, out, add)
            yield f"{left.dtype}, add={add}", out


def _activate_quantized(kernels: Kernels, make: Inputs) -> Calls:
    for kind in get_args(ActivationKind):
        up, gate = (make(_LENGTH, _HIDDEN).detach() for _ in range(2))
        kernels.activate_quantized(up, gate if kind in GATED else None, kind, into := next(_targets(up)))
        yield kind, _restored(into)


def _activate_backward_quantized(kernels: Kernels, make: Inputs) -> Calls:
    for kind in get_args(ActivationKind):
        grad, up, gate = (make(_LENGTH, _HIDDEN).detach() for _ in range(3))
        into = [next(_targets(up)) for _ in range(1 + (kind in GATED))]
        wide = kernels.activate_backward_quantized(grad, up, gate if kind in GATED else None, kind, into, True)
        yield kind, (*wide, *map(_restored, into))


def _heads(make: Inputs) -> Iterator[tuple[str, Tensor, Head]]:
    for first_id, cap in ((0, None), (20, 2.0)):
        head = Head(make(64, _WIDTH).detach(), _HIDDEN, first_id, cap=cap)
        yield f"padded rows, first_id={first_id}, cap={cap}", make(_LENGTH, 64, scale=3).detach(), head


def _logsumexp(kernels: Kernels, make: Inputs) -> Calls:
    for name, logits, head in _heads(make):
        yield name, kernels.logsumexp(logits, head)


def _cross_entropy(kernels: Kernels, make: Inputs) -> Calls:
    labels = torch.tensor([IGNORE, *range(0, 4 * (_LENGTH - 1), 4)], device=make.device)
    for name, logits, head in _heads(make):
        merged = logits.float().logsumexp(1) + 1 if head.first_id else None
        grad, changed = torch.tensor(0.5, device=make.device), logits.clone()
        yield name, kernels.cross_entropy(logits.clone(), head, labels, merged, None)
        yield f"{name}, with `grad`", (kernels.cross_entropy(changed, head, labels, merged, grad), changed)


def _adamw(kernels: Kernels, make: Inputs) -> Calls:
    def flat() -> Tensor:
        values = make(_WIDTH, _HIDDEN).detach()
        return values.to(torch.promote_types(values.dtype, torch.float32), copy=True)

    for skip in (False, True):
        state = AdamState([flat()], [flat()], [flat().square()], [torch.tensor(2.0, device=make.device)])
        divisor, skipped = (torch.tensor(value, device=make.device) for value in (4.0, skip))
        kernels.adamw(state, [flat()], AdamRates(0.1, 0.8, 0.9, 0.3, 0.01), divisor, skipped)
        yield f"skip={skip}", tuple(tensors[0] for tensors in state)


OPERATIONS: dict[str, Callable[[Kernels, Inputs], Calls]] = {
    calls.__name__.removeprefix("_"): calls
    for calls in (
        *(_linear, _norm, _dropout, _add, _add_norm, _activate, _mlp, _rope, _normed_heads, _self_attention),
        *(_attention_backend, _matmul, _logsumexp, _cross_entropy, _adamw),
        *(_quantize, _scaled_matmul, _activate_quantized, _activate_backward_quantized),
        *(_route, _group, _gather_rows, _grouped_linear, _combine_rows, _experts),
    )
}
