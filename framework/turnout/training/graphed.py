"""A step's forward and backward passes, replayed as one CUDA graph.

The update stays outside the graph. It is a few launches, which the host queues while the graph runs, so any optimizer
and any mixin work as they are, and the learning rate stays a plain number.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from turnout.base import internals
from turnout.base.cuda_graphs import CudaGraphs
from turnout.base.errors import UserError
from turnout.contracts.batch import Batch
from turnout.contracts.mesh import Objective, ShardedModel
from turnout.contracts.mixin import Mixin
from turnout.model.terms import Terms
from turnout.training.plan import Plan

_Result = tuple[Tensor, list[Tensor]]


class _Graph(NamedTuple):
    """What launches the recorded work, and the tensors that it fills."""

    replay: Callable[[], None]
    share: Tensor
    grads: list[Tensor]
    terms: dict[str, Tensor]


class GraphedModel(ShardedModel):
    """Runs a first step, which builds kernels, and a second as a rehearsal. From the third on it replays.

    All that differs between steps reaches the model in tensors that keep their memory: the batch, the count of tokens
    with the loss scale, and `context.step`. The gradients keep theirs too.
    """

    def __init__(self, model: ShardedModel, terms: Terms, graphs: CudaGraphs, *, required: bool) -> None:
        self.weights, self.replays = model.weights, 0
        self._model, self._terms, self._graphs, self._required = model, terms, graphs, required
        self._batches: list[Batch] = []
        self._divisor = torch.empty((), device=model.weights[0].values.device)
        self._calls, self._worthwhile = 0, False
        self._graph: _Graph | None = None

    def forward_backward(self, batches: Sequence[Batch], objective: Objective) -> _Result:
        self._batches = self._batches or [batch.map(torch.empty_like) for batch in batches]
        internals.foreach_copy_(_tensors(self._batches), _tensors(batches))
        scale = objective.mixin.pre_backward(torch.ones_like(self._divisor))
        torch.div(objective.tokens, scale, out=self._divisor)
        self._calls += 1
        if self._calls == 2:
            return self._rehearse()
        return self._replay() if self._worthwhile else self._compute()

    def forward(self, batches: Sequence[Batch]) -> Tensor:
        return self._model.forward(batches)

    def _compute(self) -> _Result:
        return self._model.forward_backward(self._batches, Objective(Mixin(torch.float32), self._divisor))

    def _rehearse(self) -> _Result:
        result, rehearsal = self._graphs.rehearse(self._compute)
        if rehearsal.wait and self._required:
            raise UserError(
                f"train.cuda_graph: the host waits for the GPU at {rehearsal.wait}, which it cannot do in a graph. "
                "Keep that value on the device, or set train.cuda_graph=false."
            )
        self._worthwhile = not rehearsal.wait and (rehearsal.pays or self._required)
        return result

    def _replay(self) -> _Result:
        if self._graph is None:
            (share, grads), replay = self._graphs.capture(self._compute)
            self._graph = _Graph(replay, share, grads, self._terms.take())
        self._graph.replay()
        self.replays += 1
        self._terms.put(self._graph.terms)
        return self._graph.share, list(self._graph.grads)


def with_graph(model: ShardedModel, terms: Terms, plan: Plan) -> ShardedModel:
    """The model, graphed if `train.cuda_graph` asks for that or allows it."""
    wanted = plan.recipe.settings.train.cuda_graph
    obstacles = {
        "the run is not on a GPU": plan.device.type != "cuda",
        "the run has several ranks": plan.world.size > 1,
        "the documents in each batch decide which kernels run": plan.data.masked,
    }
    obstacle = next((reason for reason, applies in obstacles.items() if applies), None)
    if obstacle and wanted is True:
        raise plan.recipe.error("train.cuda_graph", f"there can be no graph, since {obstacle}. Set it to auto.")
    return model if obstacle or not wanted else GraphedModel(model, terms, CudaGraphs(), required=wanted is True)


def _tensors(batches: Sequence[Batch]) -> list[Tensor]:
    return [value for batch in batches for value in vars(batch).values() if value is not None]
