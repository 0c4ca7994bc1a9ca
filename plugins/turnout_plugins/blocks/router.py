"""A router that gives each token its best experts, and the two ways to keep their load even."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from turnout.api import Context, ModelShape, Normal, Output, Routing, Scoring, Tally, Tallying, Weight, widen


@dataclass(frozen=True)
class Balance:
    """A zero turns one of these off."""

    loss: float = 0.0
    """This layer's weight of the auxiliary loss."""
    z_loss: float = 0.0
    bias_rate: float = 0.0


class Router(Tallying):
    """Its tally is each expert's count of tokens. Tokens without a label are routed, and never counted."""

    def __init__(
        self, shape: ModelShape, experts: int, active: int, scoring: Scoring, renormalize: bool, balance: Balance
    ) -> None:
        super().__init__()
        self.active, self.scoring, self.renormalize, self.balance = active, scoring, renormalize, balance
        self.weight = nn.Parameter(torch.empty(experts, shape.d_model))
        # As a frozen parameter it is sharded, saved and loaded like any other, and no optimizer moves it.
        self.balancing_bias = nn.Parameter(torch.empty(experts), requires_grad=False) if balance.bias_rate else None
        self.initial = {"weight": Normal(std=shape.init_std), "balancing_bias": Normal()}
        self.register_buffer("tally", torch.zeros(experts, dtype=torch.int64), persistent=False)

    def forward(self, x: Tensor) -> Routing:
        """From (batch, length, d_model), in fp32 under every policy."""
        with torch.autocast(x.device.type, enabled=False):
            logits = self.kernels.linear(widen(x), widen(self.weight))
        return self.kernels.route(logits, self.active, self.scoring, self.renormalize, self.balancing_bias)

    def with_terms(self, x: Tensor, routing: Routing, context: Context) -> Output:
        """A branch's output, with the losses and the counts of its routing while it trains."""
        if context.labeled is None or not torch.is_grad_enabled():
            return Output(x)
        counts, losses = self._counts(routing.chosen, context.labeled), {}
        if self.balance.loss:
            # An expert's load is its share of the sample's choices, as a multiple of an even share.
            whole = context.sum_over_sample(counts).to(routing.shares.dtype)
            load = whole * (self.balance.loss * len(self.tally) / whole.sum(1, keepdim=True).clamp(min=1))
            losses["balance_loss"] = (routing.shares * load[:, None]).sum(-1)
        if self.balance.z_loss:
            losses["router_z_loss"] = self.balance.z_loss * routing.lse.square()
        if context.sum_features is not None:  # Each tensor-parallel rank has routed all tokens, and counts its own.
            counts = self._counts(context.own_rows(routing.chosen), context.own_rows(context.labeled))
        return Output(x, losses, {"load": Tally(self.tally, counts.sum(0))})

    def _counts(self, chosen: Tensor, labeled: Tensor) -> Tensor:
        """(batch, experts), in integers, whose sum has no order."""
        ones = labeled[..., None].expand_as(chosen).flatten(1).long()
        return chosen.new_zeros((len(chosen), len(self.tally))).scatter_add_(1, chosen.flatten(1), ones)

    def advance(self, total: Tensor, weights: Mapping[str, Weight], skipped: Tensor) -> None:
        """Raise the bias of each expert that had less than its share, and lower the others', unless frozen."""
        if (bias := weights.get("balancing_bias")) is not None and weights["weight"].trainable:
            moves = (total.sum() - len(total) * total).sign().float()
            # Only differences matter, and a bias that stays near zero loses least in 16 bits.
            bias.values.add_(bias.part((moves - moves.mean()) * ~skipped), alpha=self.balance.bias_rate)

    @classmethod
    def figures(cls, totals: Sequence[Tensor]) -> dict[str, Tensor]:
        loads = torch.stack([*totals])
        return {
            "busiest_expert": (loads.amax(1) / loads.sum(1).clamp(min=1)).max(),
            "idle_experts": (loads == 0).sum(),
        }
