"""Low-rank adaptation: a projection computes `W x + (alpha / rank) B A x`, and only A and B learn."""

from collections.abc import Callable
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveFloat, field_validator
from torch import Tensor, nn

from turnout.api import Adapter, AdapterBuilder, Auto, InputDropout, LowRank, Normal, Projection, ProjectionPart, Target
from turnout_plugins.adapters.low_rank import add_low_rank

_PEFT_NAMES = {"all-linear": "*", "q_proj": "query", "k_proj": "key", "v_proj": "value", "o_proj": "out"} | {
    f"{name}_proj": name for name in ("gate", "up", "down")
}


class LoRA(AdapterBuilder):
    """A pair of low-rank matrices for each projection, and for each of the query, key and value."""

    rank: Annotated[int, Field(gt=0, le=4096)] = 16
    """Of each pair."""
    alpha: PositiveFloat | Auto = "auto"
    """The update is scaled by `alpha / rank`. `auto` is twice the rank."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """On the input of the low-rank update, except in experts."""

    adapts_experts = True

    @field_validator("targets")
    @classmethod
    def _also_by_peft_names(cls, targets: Any) -> Any:
        return tuple(_PEFT_NAMES.get(target, target) for target in targets)

    def build(self, target: Target) -> Adapter:
        return LowRankAdapter(target, self.rank, 2.0 if self.alpha == "auto" else self.alpha / self.rank, self.dropout)


class LowRankAdapter(Adapter):
    """Its parameters are `a` and `b`, or in a packed projection `query_a`, `query_b` and so on."""

    def __init__(self, target: Target, rank: int, scale: float, dropout: float) -> None:
        super().__init__(target)
        # An expert's rows are not in the order of the tokens, by which a mask goes.
        self.scale, self.dropout = scale, InputDropout(dropout, target) if dropout and not target.experts else None
        stack = target.weight_shape[:-2]
        self.initial: dict[str, Normal] = {}
        for a, b, part in ((*_names(part), part) for part in target.parts):
            self.register_parameter(a, nn.Parameter(torch.empty(*stack, rank, target.inputs)))
            self.register_parameter(b, nn.Parameter(torch.empty(*stack, part.outputs, rank)))
            # The variance of PEFT's uniform start, so that its learning rates carry over.
            self.initial |= {a: Normal(std=(3 * target.inputs) ** -0.5), b: Normal()}

    def forward(self, project: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        dropped = x if self.dropout is None else self.dropout(x)
        return add_low_rank(self.kernels, project, x, dropped, *self._factors(), self.scale)

    def grouped(self, project: Callable[[Tensor, Tensor], Tensor], rows: Tensor, ends: Tensor) -> Tensor:
        (a, b), multiply = self._factors(), self.kernels.grouped_linear
        return project(rows, ends) + multiply(multiply(rows, a, ends) * self.scale, b, ends)

    def merge(self, projection: Projection) -> Projection:
        (a, b), add = self._factors(), torch.baddbmm if self.target.experts else torch.addmm
        return projection._replace(weight=add(projection.weight, b, a, alpha=self.scale))

    def split(self, axis: int) -> dict[str, int]:
        """B is cut with the outputs, and A with the inputs. The other is whole on each rank."""
        inputs = axis == len(self.target.weight_shape) - 1
        return {_names(part)[not inputs]: axis for part in self.target.parts}

    def low_rank(self) -> list[LowRank]:
        pairs = ((part, *_names(part)) for part in self.target.parts)
        return [LowRank(part, getattr(self, a), getattr(self, b), self.scale) for part, a, b in pairs]

    def _factors(self) -> tuple[Tensor, Tensor]:
        """All pairs as one, of their summed rank, so that a packed projection's input and output are read once."""
        pairs = self.low_rank()
        downs, ups = [pair.a for pair in pairs], [pair.part.spread(pair.b) for pair in pairs]
        return (downs[0], ups[0]) if len(pairs) == 1 else (torch.cat(downs), torch.cat(ups, dim=1))


def _names(part: ProjectionPart) -> tuple[str, str]:
    return (f"{part.name}_a", f"{part.name}_b") if part.name else ("a", "b")
