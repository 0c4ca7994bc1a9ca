"""A whole model in one process, under the same precision rules as a sharded one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from turnout.base import internals
from turnout.base.heap import Heap
from turnout.contracts.batch import Batch
from turnout.contracts.mesh import Objective, ShardedModel
from turnout.contracts.weight import Weight
from turnout.model.experts import expert_parameters
from turnout.model.gpt import GPT
from turnout.model.initial import give_memory


class LocalModel(ShardedModel):
    """Keeps fp32 weights beside the model, whose parameters are working copies in the policy's dtype.

    This is what FSDP does on one rank, without its cost per layer and per step.
    """

    def __init__(self, model: GPT, device: torch.device) -> None:
        self.model, self._device, self._heap = model, device, Heap()
        stacked = expert_parameters(model)
        self.weights = [
            Weight(
                name,
                tuple(meta.shape),
                torch.empty(meta.shape, dtype=meta.dtype, device=device),
                (0,) * meta.ndim,
                trainable=meta.requires_grad,
                stacked=name in stacked,
            )
            for name, meta in model.named_parameters()
        ]
        stored = {weight.name: weight.values for weight in self.weights}
        dtype = model.precision.parameter
        copied = {name: values for name, values in stored.items() if values.dtype == torch.float32 != dtype}
        give_memory(model, lambda name, _: stored[name].to(dtype) if name in copied else stored[name])
        self._parameters = list(model.parameters())
        self._copies: list[Tensor] = [model.get_parameter(name) for name in copied]
        self._originals = list(copied.values())
        if model.precision.reduction == torch.float32:
            # Kernels that can write a gradient in fp32 then do so, and it is never cast.
            for parameter in self._parameters:
                parameter.grad_dtype = torch.float32
        model.add_rows_in_place(device.type)

    def forward_backward(self, batches: Sequence[Batch], objective: Objective) -> tuple[Tensor, list[Tensor]]:
        self.refresh()
        self._set_mode(training=True)
        total = torch.zeros((), device=self._device)
        grads: list[Tensor] = []
        for number, batch in enumerate(batches, 1):
            loss = self.model(batch, objective.grad)
            objective(loss).backward()
            total += loss.detach()
            del loss  # It holds the graph's nodes, which lie among the activations too.
            if self._device.type == "cpu":
                self._heap.tidy()
            # Autograd itself adds each fp32 gradient to the last as it is made, so no second set is ever held.
            if number == len(batches) or self.model.precision.reduction != torch.float32:
                self._collect(grads)
        return total, grads

    @torch.no_grad()
    def forward(self, batches: Sequence[Batch]) -> Tensor:
        self.refresh()
        self._set_mode(training=False)
        return sum((self.model(batch) for batch in batches), torch.zeros((), device=self._device))

    @torch.no_grad()
    def refresh(self) -> None:
        """Bring the working copies up to date. A weight that is used as it is stored has none."""
        if self._copies:
            internals.foreach_copy_(self._copies, self._originals)

    def _set_mode(self, *, training: bool) -> None:
        # Visiting every module costs a small model a few percent of its step.
        if self.model.training != training:
            self.model.train(training)

    def _collect(self, totals: list[Tensor]) -> None:
        """Move the parameters' gradients into fp32 totals, through the dtype that a reduction would have."""
        reduction, first = self.model.precision.reduction, not totals
        for index, parameter in enumerate(self._parameters):
            grad, parameter.grad = parameter.grad, None
            if grad is None:
                grad = parameter.new_zeros(parameter.shape if parameter.requires_grad else 0)
            if reduction != torch.float32:
                grad = grad.to(reduction)
            if first:
                totals.append(grad.float())
            else:
                totals[index] += grad
