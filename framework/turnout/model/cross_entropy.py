"""Cross-entropy fused with the output projection, a chunk of tokens at a time.

Each chunk's logits are turned into their gradient in place and multiplied out at once, so the gradients are
ready when the forward pass ends and no matmul is done twice.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from turnout.base.transfer import on_host, to_device
from turnout.contracts.batch import IGNORE
from turnout.contracts.block import Output
from turnout.contracts.loss import Head, Loss
from turnout.model.functions import gradient_dtype
from turnout.model.kernels import Kernels

_CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**29}
"""The most logits held at once. Smaller chunks would pass over the weights and their gradient too often."""
_SHARED_ROWS = 2**16
"""What stands for the rows of a divided head in sizing chunks: its ranks must cut alike, and their rows may differ."""


@dataclass(frozen=True)
class CrossEntropy:
    """A `Loss` that never holds all the logits. A loss plugin can call it, and add terms of its own."""

    kernels: Kernels
    most_logits: int

    @classmethod
    def on(cls, kernels: Kernels, device_type: str) -> "CrossEntropy":
        return cls(kernels, _CHUNK_LOGITS[device_type])

    def __call__(self, hidden: Tensor, head: Head, labels: Tensor, grad: Tensor | None) -> Tensor:
        hidden, weight, labels = hidden.contiguous(), head.weight.contiguous(), labels.contiguous()
        if not (torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)):
            return self.run(hidden, weight, head, labels, None)[0]
        # The gradient that arrives is divided by this one.
        expected = hidden.new_ones((), dtype=torch.float32) if grad is None else torch.where(grad == 0, 1, grad)
        loss: Tensor = _EarlyGradients.apply(hidden, weight, self, head, labels, expected)
        return loss

    def run(
        self, hidden: Tensor, weight: Tensor, head: Head, labels: Tensor, grad: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The loss sum and, given its gradient, those of `hidden` and of a `weight` that is not frozen."""
        kernels, rows = self.kernels, len(weight) if head.merge is None else _SHARED_ROWS
        chunks = max(1, -(-len(hidden) * rows // self.most_logits))
        size = max(1, -(-len(hidden) // (64 * chunks))) * 64
        grad_hidden = None if grad is None else torch.empty_like(hidden)
        wide = torch.promote_types(weight.dtype, torch.float32)
        grad_weight = torch.empty_like(weight, dtype=wide) if grad is not None and weight.requires_grad else None
        # One buffer for all chunks: glibc cannot fit an aligned block into the hole that its like has left.
        buffer, losses = hidden.new_empty((min(size, len(hidden)), len(weight))), []
        for start in range(0, max(1, len(hidden)), size):
            part = hidden[start : start + size]
            logits = buffer[: len(part)]
            kernels.matmul(part, weight.T, logits)
            lse = None if head.merge is None else head.merge(kernels.logsumexp(logits, head))
            losses.append(kernels.cross_entropy(logits, head, labels[start : start + size], lse, grad))
            if grad_hidden is not None:
                kernels.matmul(logits, weight, grad_hidden[start : start + size])
            if grad_weight is not None:
                kernels.matmul(logits.T, part, grad_weight, add=start > 0)
        del logits, buffer
        loss = torch.cat(losses).sum()
        return loss, grad_hidden, None if grad_weight is None else grad_weight.to(gradient_dtype(weight))


def on_labeled(loss: Loss, hidden: Tensor, head: Head, labels: Tensor, grad: Tensor | None) -> Tensor | Output:
    """Any loss, with no logits computed for the tokens that have no label."""
    rows = (on_host(labels) != IGNORE).nonzero().squeeze(1)
    if not len(rows):  # One token stays, so that the backward pass and any collectives run as on the other ranks.
        rows = rows.new_zeros(1)
    rows = to_device(rows, hidden.device)
    returned = loss(hidden.index_select(0, rows), head, labels[rows], grad)
    if isinstance(returned, Tensor):
        return returned

    def in_place(terms: Mapping[str, Any] | None) -> dict[str, Tensor]:
        return {name: term.new_zeros(len(labels)).index_put((rows,), term) for name, term in (terms or {}).items()}

    return Output(returned.x, in_place(returned.losses), in_place(returned.figures))


class _EarlyGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, loss: CrossEntropy, head: Head, labels: Tensor, expected: Tensor
    ) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            total, *grads = loss.run(hidden, weight, head, labels, expected)
        ctx.save_for_backward(expected, *grads)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        expected, *grads = ctx.saved_tensors
        # Only on a CPU can the two be compared without making the host wait.
        if not (type(grad) is Tensor and grad.is_cpu and grad == expected):
            grads = [None if early is None else early * (grad / expected) for early in grads]
        return *grads, None, None, None, None
