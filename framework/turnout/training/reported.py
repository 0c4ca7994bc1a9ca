"""The named terms of blocks and losses, on their way from each rank into the metrics."""

import torch
from torch import Tensor

from turnout.base.collective import from_all_ranks
from turnout.base.errors import UserError
from turnout.model.terms import Terms

_TAKEN = frozenset({"step", "tokens", "loss", "grad_norm", "lr", "skipped", "loss_scale", "step_seconds", "val_loss"})


def is_taken(name: str) -> bool:
    """Whether a name is one of the core's own metrics."""
    return name.partition("/")[0] in _TAKEN


class ReportedTerms:
    """The stages of a pipeline may give different names, so the ranks agree on one list at a launch's first step."""

    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self._names: list[str] | None = None

    def shares(self, like: Tensor) -> dict[str, Tensor]:
        """This rank's 0-dim share of each sum in the step that has just run, in an order that all ranks have."""
        sums = self._terms.take()
        if self._names is None:
            self._names = sorted({name for names in from_all_ranks(list(sums)) for name in names})
            if taken := list(filter(is_taken, self._names)):
                raise UserError(
                    f"A block or loss returns the term '{min(taken)}', a name that the metrics have. Rename it."
                )
        if late := sums.keys() - self._names:
            raise UserError(
                f"A block or loss returns the term '{min(late)}', which it did not at the first step. "
                "Return the same names at every step, with zeros where a term does not apply."
            )
        return {name: sums[name].to(like.dtype) if name in sums else torch.zeros_like(like) for name in self._names}
