"""Cross-entropy of the whole logits: the reference for the fused loss."""

from torch import Tensor
from torch.nn import functional as F

from turnout.api import Head, Loss, LossBuilder


def cross_entropy(hidden: Tensor, head: Head, labels: Tensor, grad: Tensor | None) -> Tensor:
    logits = head.logits(hidden)
    if head.merge is None:
        return F.cross_entropy(logits, labels, reduction="sum")
    rows = labels - head.first_id
    picked = logits.gather(1, rows.clamp(0, head.size - 1)[:, None]).squeeze(1)
    return ((head.merge(logits.logsumexp(1)) - picked) * ((rows >= 0) & (rows < head.size))).sum()


class TorchCrossEntropy(LossBuilder):
    """PyTorch's cross-entropy. It holds the logits of a whole micro-batch in fp32."""

    applies_cap = True

    def build(self) -> Loss:
        return cross_entropy
