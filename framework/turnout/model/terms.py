"""The named terms that blocks and losses return: into the backward pass, and into a step's sums."""

from typing import Any

import torch
from torch import Tensor

from turnout.base.errors import UserError
from turnout.contracts.batch import Context
from turnout.contracts.block import Output, Tally
from turnout.model.functions import widen


class Terms:
    """This rank's share of each term's sum over a step's tokens. The shares of all ranks add up to the whole."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}

    def take(self) -> dict[str, Tensor]:
        """The 0-dim sums since the last call."""
        sums, self._sums = self._sums, {}
        return sums

    def put(self, sums: dict[str, Tensor]) -> None:
        """Stand in for a pass that was replayed, and so filled the tensors that `take` once gave."""
        self._sums = dict(sums)

    def gather(self, returned: Tensor | Output, context: Context, grad: Tensor | None) -> Tensor:
        """Note the terms, and give the tensor alone. `grad` is the gradient that a sum of token losses will get.

        The losses ride on that tensor: their backward pass starts when its own does. So no mesh need know of them,
        and each stage of a pipeline differentiates its own.
        """
        if isinstance(returned, Tensor):
            return returned
        x, losses, figures = returned
        if not torch.is_grad_enabled():
            return x
        for name, values in (figures or {}).items():
            if isinstance(values, Tally):
                values.tally.add_(values.amount)
            else:
                self._add(name, values.detach(), context)
        sums = [self._add(name, values, context) for name, values in (losses or {}).items()]
        if sums and (total := torch.stack(sums).sum()).requires_grad:
            x = _Attach.apply(x, total, torch.ones_like(total) if grad is None else grad)
        return x

    def _add(self, name: str, values: Tensor, context: Context) -> Tensor:
        assert context.labeled is not None
        rows, tokens = context.stream_positions.shape, context.labeled.shape
        if values.shape not in (rows, tokens, (tokens.numel(),)):
            raise UserError(
                f"The term '{name}' has the shape {list(values.shape)}. Give one value a token, {list(rows)} here, "
                "and leave the sum to the core, so that neither the mesh nor the micro-batch can change it."
            )
        # Where tensor-parallel ranks have all computed a term for the whole sequence, each counts its own rows.
        own = context.own_rows(values.view(tokens) if values.ndim == 1 else values)
        total = torch.where(context.own_rows(context.labeled), widen(own), 0).sum()
        self._sums[name] = self._sums.get(name, 0) + total.detach()
        return total


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor, grad: Tensor) -> Tensor:
        ctx.save_for_backward(grad)
        # Unlike a view, this may be changed in place by the next block.
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad_x: Tensor) -> tuple[Tensor | None, ...]:
        return grad_x, ctx.saved_tensors[0], None
