"""Turnout's own kernels for routers and experts, behind the `Kernels` contract."""

from typing import ClassVar

import torch
from pydantic import Field
from pydantic.json_schema import SkipJsonSchema
from torch import Tensor

from turnout.api import ActivationKind, ExpertWeights, Groups, Kernels, Routing, Scoring, matmul_dtype
from turnout_plugins.kernels import routing
from turnout_plugins.kernels.activation import KINDS
from turnout_plugins.kernels.experts import Mix, ProjectGroups
from turnout_plugins.kernels.op import cast
from turnout_plugins.kernels.support import Support

_OPERATIONS = ("route", "group", "gather_rows", "grouped_linear", "combine_rows", "experts")


class ExpertKernels(Kernels):
    """A part of `Native`."""

    support: SkipJsonSchema[Support] = Field(Support(), exclude=True)
    previews: ClassVar[bool] = False
    """Whether to use the CUDA kernels that have not yet passed their tests on a GPU, such as those of routing."""

    @property
    def left_out(self) -> tuple[str, ...]:
        if not self.support.gpu:
            return ()
        return ("grouped_linear",) if self.previews else _OPERATIONS

    def route(self, logits: Tensor, active: int, scoring: Scoring, renormalize: bool, bias: Tensor | None) -> Routing:
        if not self._moves(logits) or logits.dtype != torch.float32:
            return super().route(logits, active, scoring, renormalize, bias)
        inputs = logits.contiguous(), cast(bias, torch.float32)
        return Routing(*routing.Route.apply(*inputs, active, scoring == "sigmoid", renormalize))

    def group(self, chosen: Tensor, experts: int) -> Groups:
        if "group" in self.left_out:
            return super().group(chosen, experts)
        return Groups(*routing.group(cast(chosen, torch.int64), experts))

    def gather_rows(self, x: Tensor, groups: Groups) -> Tensor:
        if not self._moves(x):
            return super().gather_rows(x, groups)
        rows: Tensor = routing.Gather.apply(x.contiguous(), groups.places, matmul_dtype(x))
        return rows

    def grouped_linear(self, rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        if (dtype := matmul_dtype(rows)) not in self.support.tiled:
            return super().grouped_linear(rows, weight, ends)
        out: Tensor = ProjectGroups.apply(cast(rows, dtype), cast(weight, dtype), ends)
        return out

    def combine_rows(self, rows: Tensor, weights: Tensor | None, groups: Groups) -> Tensor:
        if not self._moves(rows):
            return super().combine_rows(rows, weights, groups)
        tokens: Tensor = routing.Combine.apply(rows.contiguous(), groups.places, cast(weights, torch.float32))
        return tokens

    def experts(
        self, x: Tensor, weights: Tensor | None, groups: Groups, matrices: ExpertWeights, kind: ActivationKind
    ) -> Tensor:
        if (dtype := matmul_dtype(x)) not in self.support.tiled:
            return super().experts(x, weights, groups, matrices, kind)
        inputs = cast(x, dtype), cast(weights, torch.float32), *(cast(matrix, dtype) for matrix in matrices)
        out: Tensor = Mix.apply(*inputs, list(groups), KINDS[kind])
        return out

    def _moves(self, x: Tensor) -> bool:
        """Whether the kernels that route and move rows are in use, and take this tensor."""
        return "route" not in self.left_out and x.dtype in self.support.dtypes
