"""A mixture of experts as a layer. It is given each token's experts, so any router can stand before it."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from turnout.base.errors import UserError
from turnout.contracts.shape import GATED, ModelShape
from turnout.model.branches import residual_std
from turnout.model.kernels import ActivationKind
from turnout.model.layers import Layer, Normal, is_plain
from turnout.model.routing import ExpertWeights, Groups

Compute = Callable[[Tensor, Tensor], Tensor]
"""From (count, d_model) rows, and the (count,) number of each one's expert among this rank's, to their outputs."""

TokenExchange = Callable[[Tensor, Tensor, Compute], Tensor]
"""Takes (count, d_model) rows, sorted by expert, and the (experts,) ends of their groups. It has each row computed on
the rank that holds its expert, and gives the outputs in the same order."""


class GroupedLinear(Layer):
    """A projection for each expert, in one (experts, outputs, inputs) weight. It has no bias."""

    def __init__(self, experts: int, inputs: int, outputs: int, *, std: float) -> None:
        super().__init__()
        self.experts, self.in_features, self.out_features = experts, inputs, outputs
        self.weight = nn.Parameter(torch.empty(experts, outputs, inputs))
        self.initial = {"weight": Normal(std=std)}

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        """(count, inputs) rows, sorted by expert, to (count, outputs). `ends` is that of their `Groups`."""
        return self.kernels.grouped_linear(rows, self.weight, ends)


class Experts(Layer):
    """`count` MLPs of `width` hidden units, with the shape's activation or the one given. No token is dropped."""

    exchange: TokenExchange | None = None
    """A mesh sets this where it gives a rank only some of the experts."""

    def __init__(self, shape: ModelShape, count: int, width: int, activation: ActivationKind | None = None) -> None:
        super().__init__()
        self.count, self.activation = count, activation or shape.mlp
        gated = self.activation in GATED
        self.gate = GroupedLinear(count, shape.d_model, width, std=shape.init_std) if gated else None
        self.up = GroupedLinear(count, shape.d_model, width, std=shape.init_std)
        self.down = GroupedLinear(count, width, shape.d_model, std=residual_std(shape))

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Each token's weighted sum of its experts' outputs, in the shape of `x`, which is (..., d_model).

        `chosen` has the numbers of those experts, and `weights` their weights. Both are (..., active).
        """
        if not x.shape[:-1] == chosen.shape[:-1] == weights.shape[:-1] or chosen.shape != weights.shape:
            shapes = ", ".join(str(list(each.shape)) for each in (x, chosen, weights))
            raise ValueError(f"Experts takes (..., d_model), (..., active) and (..., active), and got {shapes}.")
        kernels, tokens, weights = self.kernels, x.reshape(-1, x.shape[-1]), weights.reshape(-1, weights.shape[-1])
        groups = kernels.group(chosen.reshape(weights.shape), self.count)
        if self.exchange is None:
            return self._mix(tokens, weights, groups).view(x.shape)
        rows = self.exchange(kernels.gather_rows(tokens, groups), groups.ends, self._compute)
        return kernels.combine_rows(rows, weights, groups).view(x.shape)

    def _compute(self, rows: Tensor, experts: Tensor) -> Tensor:
        """Rows that have arrived are tokens with one expert each."""
        return self._mix(rows, None, self.kernels.group(experts[:, None], len(self.up.weight)))

    def _mix(self, tokens: Tensor, weights: Tensor | None, groups: Groups) -> Tensor:
        kernels, gate, up, down = self.kernels, self.gate, self.up, self.down
        if all(part is None or is_plain(part, GroupedLinear) for part in (gate, up, down)):
            matrices = ExpertWeights(up.weight, None if gate is None else gate.weight, down.weight)
            return kernels.experts(tokens, weights, groups, matrices, self.activation)
        rows, ends = kernels.gather_rows(tokens, groups), groups.ends
        hidden = kernels.activate(up(rows, ends), None if gate is None else gate(rows, ends), self.activation)
        return kernels.combine_rows(down(hidden, ends), weights, groups)


def split_experts(shape: ModelShape, name: str) -> dict[str, int]:
    """The `axes` of a `Split` that divide the hidden units of each expert in the layer of this name."""
    gate = {f"{name}.gate.weight": 1} if shape.mlp in GATED else {}
    return gate | {f"{name}.up.weight": 1, f"{name}.down.weight": 2}


def experts_in(module: nn.Module) -> Iterator[Experts]:
    return (part for part in module.modules() if isinstance(part, Experts))


def experts_to_deal(model: nn.Module, ranks: int) -> list[Experts]:
    """A model's layers, if each of so many ranks can have an equal number of their experts."""
    if not (layers := list(experts_in(model))):
        raise UserError("mesh: ep divides the experts of `Experts` layers, and this block has none. Set mesh.ep=1.")
    if uneven := [layer.count for layer in layers if layer.count % ranks]:
        most = math.gcd(ranks, *uneven)
        raise UserError(f"mesh: ep {ranks} does not divide a layer's {uneven[0]} experts. Set mesh.ep={most}.")
    return layers


def expert_parameters(module: nn.Module) -> set[str]:
    """The names of those in `Experts` layers, with any adapters'. The first axis of each goes over the experts."""
    held = {parameter for layer in experts_in(module) for parameter in layer.parameters()}
    return {name for name, parameter in module.named_parameters() if parameter in held}
