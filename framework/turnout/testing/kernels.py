"""Checks of kernels: each operation that they override, against its reference in float64."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from turnout.base.hardware import find_device
from turnout.contracts.precision import DTYPE_NAMES, Precision
from turnout.model.gpt import autocast
from turnout.model.kernels import REFERENCE, Kernels, Unavailable
from turnout.testing.fixtures import NotChecked, Violation, expect, noise, relative_error
from turnout.testing.lab import Lab
from turnout.testing.operations import OPERATIONS, Inputs

_BF16 = torch.bfloat16
_TOLERANCE = {torch.float32: 2e-5, _BF16: 3e-2}
_PRECISIONS = {
    "fp32": Precision(),
    "bf16": Precision(_BF16, _BF16, _BF16, _BF16, _BF16),
    "bf16 autocast": Precision(_BF16),
}


class _Outcome(NamedTuple):
    call: str
    results: list[Tensor]
    grads: dict[int, Tensor]
    """By the order in which the inputs were made."""


def equal_their_references(kernels: Kernels, lab: Lab) -> None:
    """Each overridden operation has its reference's dtypes, values and gradients, at odd sizes and strides."""
    reasons, served = [], []
    for device, (name, precision) in product({find_device("cpu"), find_device()}, _PRECISIONS.items()):
        try:
            served.append((name, kernels.resolve(device, precision), device.torch, precision))
        except Unavailable as error:
            reasons.append(str(error))
    if not served:
        raise NotChecked(f"they are not available on this machine: {reasons[0]}.")
    for operation, (name, built, place, precision), strided in product(OPERATIONS, served, (False, True)):
        if kernels.overrides(operation):
            where = f"{operation}, in {name} on {place.type}{' with strided inputs' if strided else ''}"
            try:
                _compare(built, operation, place, precision, strided=strided)
            except Violation as error:
                raise Violation(f"{where}, {error} Kernels.{operation} is its definition.") from error
            except (RuntimeError, ValueError, TypeError, IndexError) as error:
                raise Violation(
                    f"{where}, raised {type(error).__name__}: {error}. Call super().{operation} for the sizes, strides "
                    "and dtypes that a kernel does not take."
                ) from error


def _compare(kernels: Kernels, operation: str, device: torch.device, precision: Precision, *, strided: bool) -> None:
    dtypes, wide = (precision.compute, precision.compute, precision.residual), torch.float64
    ours = _outcomes(kernels, operation, Inputs(device, *dtypes, strided), precision)
    plain = _outcomes(REFERENCE, operation, Inputs(device, *dtypes), precision)
    exact = _outcomes(REFERENCE, operation, Inputs(torch.device("cpu"), precision.compute, wide, wide), Precision())
    for found, typed, wanted in zip(ours, plain, exact, strict=True):
        call = f"for {found.call},"
        for result, model in zip(found.results, typed.results, strict=True):
            expect(
                (result.shape, result.dtype) == (model.shape, model.dtype),
                f"{call} gives {_describe(result)} where the reference gives {_describe(model)}.",
            )
        expect(
            found.grads.keys() == wanted.grads.keys(),
            f"{call} leaves an input without its gradient. Wrap a kernel in a torch.autograd.Function.",
        )
        pairs = [("a result", *pair) for pair in zip(found.results, wanted.results, strict=True)]
        pairs += [(f"the gradient of {_describe(grad)}", grad, wanted.grads[n]) for n, grad in found.grads.items()]
        for subject, actual, expected in pairs:
            error = relative_error(actual, expected)
            expect(
                error < _TOLERANCE[precision.compute], f"{call} gives {subject} that is {error:.1e} away from float64."
            )


def _outcomes(kernels: Kernels, operation: str, make: Inputs, precision: Precision) -> Iterator[_Outcome]:
    calls = OPERATIONS[operation](kernels, make)
    while True:
        with autocast(precision, make.device.type):
            call, returned = next(calls, ("", ()))
        if not call:
            return
        results: list[Tensor] = list(returned) if isinstance(returned, tuple) else [returned]
        expect(
            all(torch.equal(made, original) for made, original in zip(make.made, make.originals, strict=True)),
            f"for {call}, writes to an input, which others still read.",
        )
        weighted = [(each * noise(*each.shape).to(_BF16).to(each)).sum() for each in results if each.requires_grad]
        grads = torch.autograd.grad(weighted, make.made, allow_unused=True) if weighted else ()
        yield _Outcome(call, results, {n: grad for n, grad in enumerate(grads) if grad is not None})


def _describe(tensor: Tensor) -> str:
    return f"{DTYPE_NAMES.get(tensor.dtype, tensor.dtype)} {list(tensor.shape)}"


CHECKS = (equal_their_references,)
