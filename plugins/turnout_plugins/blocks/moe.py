"""The standard block with a mixture of experts in place of its MLP."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from turnout.api import (
    MLP,
    Attention,
    Auto,
    Context,
    Experts,
    ModelShape,
    Norm,
    Output,
    Residual,
    Scoring,
    SelfAttention,
    Split,
    UserError,
    split_branches,
    split_experts,
)
from turnout_plugins.blocks.optimized import Optimized, OptimizedBlock
from turnout_plugins.blocks.router import Balance, Router


class Mixture(nn.Module):
    """(batch, length, d_model) to the same shape. The shared experts are one wider MLP."""

    def __init__(self, router: Router, experts: Experts, shared: MLP | None) -> None:
        super().__init__()
        self.router, self.experts, self.shared = router, experts, shared

    def forward(self, x: Tensor, context: Context) -> Output:
        routing = self.router(x)
        mixed = self.experts(x, routing.chosen, routing.weights)
        return self.router.with_terms(mixed if self.shared is None else mixed + self.shared(x), routing, context)


class MoeBlock(nn.Module):
    def __init__(self, shape: ModelShape, layer: int, attention: Attention, mixture: Mixture) -> None:
        super().__init__()
        self.attention_norm, self.attention = Norm(shape), SelfAttention(shape, attention)
        self.mlp_norm, self.mlp = Norm(shape), mixture
        self.add_attention = Residual(shape.dropout, site=2 * layer + 1)
        self.add_mlp = Residual(shape.dropout, site=2 * layer + 2)

    def forward(self, x: Tensor, context: Context) -> Output:
        x, normed = self.attention_norm.fork(x, context)
        x, normed = self.add_attention.with_norm(x, self.attention(normed, context), self.mlp_norm, context)
        mixed: Output = self.mlp(normed, context)
        return mixed._replace(x=self.add_mlp(x, mixed.x, context))


class Moe(Optimized):
    """A router sends each token to a few of many MLPs."""

    experts: Annotated[int, Field(gt=0, le=4096)] = 8
    """In each layer that has them, without the shared ones."""
    active: Annotated[int, Field(gt=0, le=64)] = 2
    """Of those, how many each token goes to."""
    d_expert: PositiveInt | Auto = "auto"
    """An expert's hidden width. `auto` is `model.d_mlp` over `active + shared`, for the FLOPs of the dense model."""
    shared: NonNegativeInt = 0
    """Further experts that every token goes to, with a weight of 1."""
    dense_layers: NonNegativeInt = 0
    """How many of the first layers have a plain MLP of `model.d_mlp` instead."""
    scoring: Scoring = "softmax"
    """What turns the router's logits into the experts' scores."""
    renormalize: bool | Auto = "auto"
    """Divide the chosen experts' scores by their sum. `auto` does so unless there is only one."""
    balance: Literal["loss", "bias", "none"] = "loss"
    """How the load is kept even: by an auxiliary loss, or by a bias on the choice that follows the last step's load."""
    balance_weight: PositiveFloat = 0.01
    """The weight of the auxiliary loss, which is averaged over the layers and is 1 for an even load."""
    bias_rate: PositiveFloat = 0.001
    """How far a step moves the bias."""
    z_loss: NonNegativeFloat = 0.001
    """The weight of the squared logsumexp of the router's logits, averaged over the layers."""

    operations = (*Optimized.operations, "route", "experts")

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if self.active > self.experts:
            raise ValueError(f"active is {self.active}, and there are only {self.experts} experts")
        for option, used_by in (("balance_weight", "loss"), ("bias_rate", "bias")):
            if self.balance != used_by and getattr(self, option) != Moe.model_fields[option].default:
                raise ValueError(f"{option} has no effect unless balance is {used_by}")
        return self

    @property
    def renormalizes(self) -> bool:
        return self.active > 1 if self.renormalize == "auto" else self.renormalize

    @property
    def is_static(self) -> bool:
        """The CPU's kernels read the groups' sizes themselves. On some GPUs, PyTorch's grouped matmul asks the host."""
        return self.recorder() is not None

    def width(self, d_mlp: int) -> int:
        """That of an expert."""
        return max(1, d_mlp // (self.active + self.shared)) if self.d_expert == "auto" else self.d_expert

    def mathematics(self, shape: ModelShape) -> dict[str, Any]:
        stated = self.model_dump(include={"experts", "active", "shared", "dense_layers", "scoring"})
        stated |= {"d_expert": self._width(shape), "renormalize": self.renormalizes}
        return stated | {"balancing_bias": self.balance == "bias", "d_mlp": shape.d_mlp if self.dense_layers else None}

    def remarks(self) -> list[str]:
        lacking = {
            "a balancing bias": self.balance == "bias",
            "shared experts": self.shared,
            "sigmoid scores": self.scoring == "sigmoid",
        }
        if used := [feature for feature, present in lacking.items() if present]:
            return [f"This model cannot be exported: mixtral, qwen3_moe and olmoe lack {' and '.join(used)}."]
        return []

    def build(self, shape: ModelShape, layer: int, attention: Attention) -> nn.Module:
        if self.dense_layers >= shape.n_layers:
            raise UserError(
                f"block.dense_layers: {self.dense_layers} leaves none of the {shape.n_layers} layers for the experts. "
                "Lower it, or use block=optimized."
            )
        if layer < self.dense_layers:
            return OptimizedBlock(shape, layer, attention)
        width, layers = self._width(shape), shape.n_layers - self.dense_layers
        balance = Balance(
            loss=self.balance_weight / layers if self.balance == "loss" else 0.0,
            z_loss=self.z_loss / layers,
            bias_rate=self.bias_rate if self.balance == "bias" else 0.0,
        )
        router = Router(shape, self.experts, self.active, self.scoring, self.renormalizes, balance)
        shared = MLP(shape, width=self.shared * width) if self.shared else None
        return MoeBlock(shape, layer, attention, Mixture(router, Experts(shape, self.experts, width), shared))

    def split(self, shape: ModelShape) -> Split:
        """The router is whole on each rank. Experts, shared experts and dense MLPs all divide their hidden units."""
        dense = split_branches(shape)
        axes = {name: axis for name, axis in dense.axes.items() if self.dense_layers or not name.startswith("mlp.")}
        axes |= split_experts(shape, "mlp.experts")
        axes |= split_branches(shape, mlp="mlp.shared").axes if self.shared else {}
        units = {key: count for key, count in dense.units.items() if self.dense_layers or key != "model.d_mlp"}
        return Split(dense.branches, axes, units | {"block.d_expert": self._width(shape)})

    def _width(self, shape: ModelShape) -> int:
        """A width that is given leaves `model.d_mlp` unread, and the run's header then says so."""
        return self.width(shape.d_mlp) if self.d_expert == "auto" else self.d_expert
