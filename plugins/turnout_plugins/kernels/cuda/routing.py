"""The launches of routing, and of moving between tokens and rows. The grouped matmuls are PyTorch's."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from turnout_plugins.kernels import routing
from turnout_plugins.kernels.cuda.grid import Grid, Machine, access, ceil, threads_for
from turnout_plugins.kernels.norm import Maybe
from turnout_plugins.kernels.op import implement
from turnout_plugins.kernels.routing import Routed, Sorted

_TOKENS_A_BLOCK = 64


@dataclass(frozen=True)
class RoutingLaunches:
    """A method takes the outputs to fill, and then its op's arguments."""

    machine: Callable[[torch.device], Machine]

    def register(self, device: torch.library.Library) -> None:
        implement(device, routing.route, self.route)
        implement(device, routing.route_backward, self.route_backward)
        implement(device, routing.group, self.group)
        implement(device, routing.spread, self.spread)
        implement(device, routing.combine, self.combine)

    def route(self, out: Routed, /, logits: Tensor, bias: Maybe, active: int, sigmoid: bool, renormalize: bool) -> None:
        lse, router = out[3], (logits.shape[-1], active, sigmoid, renormalize)
        self._by_token(lse).run("routing.cu", "route", router, logits, bias, lse.numel(), *out)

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
        lse, router = routed[3], (logits.shape[-1], routed[0].shape[-1], sigmoid, renormalize)
        self._by_token(lse).run("routing.cu", "route_backward", router, logits, *routed, *grads, lse.numel(), grad)

    def group(self, out: Sorted, /, chosen: Tensor, experts: int) -> None:
        grid = Grid(self.machine(chosen.device), experts, threads=1024)
        grid.run("routing.cu", "group", (), chosen, chosen.numel(), *out)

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
        grid, constants = self._by_row(places, tokens, others, out[0])
        grid.run("rows.cu", "spread", constants, tokens, places, weights, others, *out)

    def combine(self, tokens: Tensor, /, rows: Tensor, places: Tensor, weights: Maybe, dtype: torch.dtype) -> None:
        grid, constants = self._by_row(places, tokens, rows)
        grid.run("rows.cu", "combine", constants, rows, places, weights, tokens)

    def _by_token(self, lse: Tensor) -> Grid:
        return Grid(self.machine(lse.device), ceil(lse.numel(), _TOKENS_A_BLOCK), _TOKENS_A_BLOCK)

    def _by_row(self, places: Tensor, tokens: Tensor, *rows: Maybe) -> tuple[Grid, tuple[int, ...]]:
        (count, active), width = places.shape, tokens.shape[1]
        vector = access(width, tokens, *rows)
        return Grid(self.machine(tokens.device), count, threads_for(width, vector, most=256)), (width, vector, active)
