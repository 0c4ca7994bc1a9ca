"""Cross-entropy of one chunk of (tokens, columns) logits. Columns from `size` on are padding."""

import torch
from torch import Tensor

from turnout.api import IGNORE, widen
from turnout_plugins.kernels.op import op

Maybe = Tensor | None


def logsumexp_reference(logits: Tensor, size: int) -> Tensor:
    return widen(logits[:, :size]).logsumexp(1)


def reference(logits: Tensor, size: int, labels: Tensor, first_id: int, lse: Maybe, grad: Maybe) -> Tensor:
    real, column = widen(logits[:, :size]), labels[:, None] - first_id
    lse = real.logsumexp(1) if lse is None else lse
    here, column = (column >= 0) & (column < size), column.clamp(0, size - 1)
    losses = torch.where(here, lse[:, None] - real.gather(1, column), 0).squeeze(1)
    if grad is not None:
        excess = real.sub_(lse[:, None]).exp_().scatter_add_(1, column, -here.to(real.dtype))
        logits[:, :size] = excess.mul_((grad * (labels != IGNORE))[:, None])
        logits[:, size:] = 0
    return losses


@op("logsumexp(Tensor logits, SymInt size) -> Tensor")
def logsumexp(logits: Tensor, size: int) -> Tensor:
    """Each token's, in fp32."""
    return logits.new_empty(logits.shape[0], dtype=torch.float32)


@op(
    "cross_entropy(Tensor(a!) logits, SymInt size, Tensor labels, SymInt first_id, Tensor? lse, Tensor? grad) -> Tensor"
)
def cross_entropy(logits: Tensor, size: int, labels: Tensor, first_id: int, lse: Maybe, grad: Maybe) -> Tensor:
    """Each token's fp32 loss, which is 0 unless `label - first_id` is one of the `size` columns.

    `lse` stands in for the logsumexp of these columns. With `grad`, 0-dim and fp32, the logits become their own
    gradient: `grad * (softmax - one_hot)`, and 0 in the padding and where the label is `IGNORE`.
    """
    return logits.new_empty(logits.shape[0], dtype=torch.float32)
