"""Cross-entropy of one chunk of (tokens, columns) logits, as `Kernels` describes it. A `cap` of 0 is none."""

import torch
from torch import Tensor

from turnout_plugins.kernels.op import op


@op(
    "cross_entropy(Tensor(a!) logits, SymInt size, float cap, Tensor? labels, SymInt first_id, Tensor? lse, "
    "Tensor? grad) -> Tensor"
)
def cross_entropy(
    logits: Tensor, size: int, cap: float, labels: Tensor | None, first_id: int, lse: Tensor | None, grad: Tensor | None
) -> Tensor:
    """Each token's loss, or without labels its logsumexp."""
    return logits.new_empty(logits.shape[0], dtype=torch.float32)


def logsumexp(logits: Tensor, size: int, cap: float) -> Tensor:
    return cross_entropy(logits, size, cap, None, 0, None, None)
