"""The CPU kernels of routing and of the experts: each op's arguments and outputs, in the order of its struct."""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from turnout_plugins.kernels import activation, experts, routing
from turnout_plugins.kernels.cpu.library import Library
from turnout_plugins.kernels.experts import Mixed
from turnout_plugins.kernels.norm import Maybe
from turnout_plugins.kernels.op import implement
from turnout_plugins.kernels.routing import Routed, Sorted


@dataclass(frozen=True)
class ExpertLaunches:
    """A method takes the outputs to fill, and then its op's arguments."""

    library: Library

    def register(self, device: torch.library.Library) -> None:
        implement(device, routing.route, self.route)
        implement(device, routing.route_backward, self.route_backward)
        implement(device, routing.group, self.group)
        implement(device, routing.spread, self.spread)
        implement(device, routing.combine, self.combine)
        implement(device, experts.grouped_linear, self.grouped_linear)
        implement(device, experts.grouped_linear_backward, self.grouped_linear_backward)
        implement(device, experts.experts, self.experts)
        implement(device, experts.experts_backward, self.experts_backward)

    def route(self, out: Routed, /, logits: Tensor, bias: Maybe, active: int, sigmoid: bool, renormalize: bool) -> None:
        router = logits.shape[-1], active, sigmoid, renormalize, out[3].numel()
        self.library.call("route", *router, logits, bias, *out, None, None, None, None)

    def route_backward(
        self,
        grad: Tensor,
        /,
        logits: Tensor,
        routed: list[Tensor],
        grads: list[Tensor],
        sigmoid: bool,
        renormalize: bool,
    ) -> None:
        router = logits.shape[-1], routed[0].shape[-1], sigmoid, renormalize, routed[3].numel()
        self.library.call("route_backward", *router, logits, None, *routed, *grads, grad)

    def group(self, out: Sorted, /, chosen: Tensor, experts: int) -> None:
        numbers = chosen.numpy()
        if chosen.dtype != torch.int64 or numbers.min(initial=0) < 0 or numbers.max(initial=0) >= experts:
            raise IndexError(f"a token's experts must be int64 numbers from 0 to {experts - 1}")
        self.library.call("group", chosen, chosen.numel(), experts, *out)

    def spread(
        self,
        out: tuple[Tensor, Maybe],
        /,
        tokens: Tensor,
        places: Tensor,
        weights: Maybe,
        others: Maybe,
        dtype: torch.dtype,
    ) -> None:
        self.library.call("spread", tokens, out[0], places, weights, *places.shape, tokens.shape[1], others, out[1])

    def combine(self, tokens: Tensor, /, rows: Tensor, places: Tensor, weights: Maybe, dtype: torch.dtype) -> None:
        self.library.call("combine", tokens, rows, places, weights, *places.shape, tokens.shape[1], None, None)

    def grouped_linear(self, out: Tensor, /, rows: Tensor, weight: Tensor, ends: Tensor) -> None:
        _require_fit(weight, ends, rows.shape[1], rows)
        if (last := ends.numpy()[-1]) != len(rows):
            raise ValueError(f"the groups have {last} rows, and there are {len(rows)}")
        self.library.call("grouped_linear", *_stack(weight), ends, len(ends), rows, out, None)

    def grouped_linear_backward(
        self, _: None, /, grad: Tensor, rows: Maybe, weight: Tensor, ends: Tensor, grad_rows: Maybe, grad_weight: Maybe
    ) -> None:
        stack = _stack(weight, grad_weight)
        self.library.call("grouped_linear_backward", *stack, ends, len(ends), rows, grad, grad_rows)

    def experts(
        self, out: Mixed, /, x: Tensor, weights: Maybe, groups: list[Tensor], matrices: list[Maybe], kind: int
    ) -> None:
        (up, gate, down), (mixed, ups, gates) = cast(list[Tensor], matrices), out
        activation.require_gate(gate, kind)
        _require_fit(up, groups[0], x.shape[1], x)
        _require_fit(down, groups[0], up.shape[1], x)
        if down.shape[1] != x.shape[1] or (gate is not None and (gate.shape, gate.dtype) != (up.shape, up.dtype)):
            raise ValueError("the experts' matrices do not fit each other")
        stacks = (field for matrix in matrices for field in _stack(matrix))
        self.library.call("experts", *stacks, *_pairs(groups, weights), kind, x, ups, gates, mixed, None, None)

    # fmt: off
    def experts_backward(
        self, out: tuple[Tensor, Maybe], /, grad: Tensor, x: Tensor, weights: Maybe, groups: list[Tensor],
        matrices: list[Maybe], kind: int, ups: Tensor, gates: Maybe, grad_up: Maybe, grad_gate: Maybe, grad_down: Maybe,
    ) -> None:
        pairs = zip(matrices, (grad_up, grad_gate, grad_down), strict=True)
        stacks = (field for pair in pairs for field in _stack(*pair))
        self.library.call("experts_backward", *stacks, *_pairs(groups, weights), kind, x, ups, gates, grad, *out)
    # fmt: on


def _stack(weight: Maybe, grad: Maybe = None) -> tuple[Any, ...]:
    return weight, grad, *((0, 0) if weight is None else weight.shape[1:])


def _pairs(groups: list[Tensor], weights: Maybe) -> tuple[Any, ...]:
    ends, _, places = groups
    return *groups, weights, len(ends), *places.shape


def _require_fit(weight: Tensor, ends: Tensor, inputs: int, like: Tensor) -> None:
    if (len(weight), weight.shape[2], weight.dtype, ends.dtype) != (len(ends), inputs, like.dtype, torch.int64):
        raise ValueError(f"a {weight.dtype} weight of {list(weight.shape)} does not fit its rows or their groups")
