from dataclasses import replace

from torch.nn import functional as F

from turnout.api import IGNORE, LossBuilder, Output
from turnout_plugins.losses.plain import cross_entropy


def mean(hidden, head, labels, grad):
    return cross_entropy(hidden, head, labels, grad) / (labels != IGNORE).sum()


def whole_vocabulary(hidden, head, labels, grad):
    return F.cross_entropy(head.logits(hidden), labels, reduction="sum")


def unmerged(hidden, head, labels, grad):
    return cross_entropy(hidden, replace(head, merge=lambda lse: lse), labels, grad)


def from_row_zero(hidden, head, labels, grad):
    return cross_entropy(hidden, replace(head, first_id=0), labels, grad)


def uncapped(hidden, head, labels, grad):
    return cross_entropy(hidden, replace(head, cap=None), labels, grad)


def padded(hidden, head, labels, grad):
    return cross_entropy(hidden, replace(head, size=len(head.weight)), labels, grad)


def narrow_sum(hidden, head, labels, grad):
    return F.cross_entropy(head.logits(hidden), labels, reduction="none").to(hidden.dtype).sum().float()


def summed_term(hidden, head, labels, grad):
    return Output(cross_entropy(hidden, head, labels, grad), losses={"z": head.logits(hidden).logsumexp(1).mean()})


def divided_term(hidden, head, labels, grad):
    return Output(cross_entropy(hidden, head, labels, grad), losses={"size": hidden.square().sum(1) / len(hidden)})


def unmerged_term(hidden, head, labels, grad):
    return Output(cross_entropy(hidden, head, labels, grad), losses={"z": head.logits(hidden).logsumexp(1).square()})


class Wrong(LossBuilder):
    function: str
    applies_cap = True

    def build(self):
        return globals()[self.function]


FAULTS = {
    function.__name__: (Wrong(function=function.__name__), message)
    for function, message in {
        mean: "Return a sum, not a mean",
        whole_vocabulary: "head.first_id on. Pass their logsumexp through head.merge",
        unmerged: "shares of 'loss' add up.*head.merge",
        from_row_zero: "shares of 'loss' add up.*head.first_id",
        uncapped: "sets applies_cap, but",
        padded: "Rows from head.size on changed",
        narrow_sum: "Cast the logits to fp32",
        summed_term: r"the term 'z' has the shape \[\]",
        divided_term: "'size' depends on the other tokens",
        unmerged_term: "shares of 'z' add up.*head.merge",
    }.items()
}
