"""Cross-entropy fused with the output projection, a chunk of tokens at a time.

Each chunk's logits are turned into their gradient in place and multiplied out at once, so the gradients are
ready when the forward pass ends and no product is done twice.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
from pydantic import PrivateAttr
from torch import Tensor

from turnout.api import Device, Head, Loss, LossBuilder, Precision
from turnout_plugins.kernels import cross_entropy, linear
from turnout_plugins.kernels.selection import WithKernels

_CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**29}
"""The most logits held at once. Smaller chunks would pass over the weights and their gradient too often."""
_SHARED_ROWS = 2**16
"""What stands for the rows of a divided head in sizing chunks: its ranks must cut alike, and their rows may differ."""


@dataclass(frozen=True)
class _Chunked:
    native: bool
    most_logits: int

    def __call__(self, hidden: Tensor, head: Head, labels: Tensor, grad: Tensor | None) -> Tensor:
        hidden, weight, labels = hidden.contiguous(), head.weight.contiguous(), labels.contiguous()
        if not (torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)):
            return self.run(hidden, weight, head, labels, None)[0]
        # The gradient that arrives is divided by this one.
        expected = hidden.new_ones((), dtype=torch.float32) if grad is None else torch.where(grad == 0, 1, grad)
        arguments = (hidden, weight, self, head, labels, expected)
        loss: Tensor = _EarlyGradients.apply(*arguments)
        return loss

    def run(self, hidden: Tensor, weight: Tensor, head: Head, labels: Tensor, grad: Tensor | None) -> list[Tensor]:
        """The loss sum and, given its gradient, those of `hidden` and of `weight`."""
        product = linear.product if self.native else linear.product_reference
        product_into = linear.product_into if self.native else linear.product_into_reference
        logsumexp = cross_entropy.logsumexp if self.native else cross_entropy.logsumexp_reference
        score = cross_entropy.cross_entropy if self.native else cross_entropy.reference
        rows = len(weight) if head.merge is None else _SHARED_ROWS
        chunks = max(1, -(-len(hidden) * rows // self.most_logits))
        size = max(1, -(-len(hidden) // (64 * chunks))) * 64
        losses, grad_hidden, grad_weight = [], [], None
        # One buffer for all chunks: glibc cannot fit an aligned block into the hole that its like has left.
        buffer = hidden.new_empty((min(size, len(hidden)), len(weight)))
        for part, wanted in zip(hidden.split(size), labels.split(size), strict=True):
            logits = buffer[: len(part)]
            product_into(part, weight.T, logits, False)
            lse = None if head.merge is None else head.merge(logsumexp(logits, head.size))
            losses.append(score(logits, head.size, wanted, head.first_id, lse, grad))
            if grad is not None:
                grad_hidden.append(product(logits, weight, part.dtype))
                if grad_weight is None:
                    grad_weight = product(logits.T, part, torch.promote_types(weight.dtype, torch.float32))
                else:
                    product_into(logits.T, part, grad_weight, True)
        del logits, buffer
        loss = torch.cat(losses).sum()
        if grad_weight is None:
            return [loss]
        return [loss, torch.cat(grad_hidden), grad_weight.to(linear.gradient_dtype(weight))]


class _EarlyGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, chunked: _Chunked, head: Head, labels: Tensor, expected: Tensor
    ) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            loss, *grads = chunked.run(hidden, weight, head, labels, expected)
        ctx.save_for_backward(expected, *grads)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        expected, *grads = ctx.saved_tensors
        # Only on a CPU can the two be compared without making the host wait.
        if not (type(grad) is Tensor and grad.is_cpu and grad == expected):
            grads = [early * (grad / expected) for early in grads]
        return *grads, None, None, None, None


class FusedCrossEntropy(WithKernels, LossBuilder):
    """Cross-entropy that holds the logits of a few tokens at a time."""

    holds_logits = False
    _most_logits: int = PrivateAttr(_CHUNK_LOGITS["cpu"])

    def resolve(self, device: Device, precision: Precision) -> Self:
        resolved = self.select("loss", ["cross_entropy"], device, precision)
        resolved._most_logits = _CHUNK_LOGITS[device.type]
        return resolved

    def build(self) -> Loss:
        return _Chunked(bool(self._native), self._most_logits)
