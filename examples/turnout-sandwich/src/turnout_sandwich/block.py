"""A block that normalizes each branch's output as well as its input."""

from torch import Tensor, nn

from turnout.api import (
    MLP,
    Attention,
    BlockBuilder,
    Context,
    ModelShape,
    Norm,
    Normal,
    Residual,
    SelfAttention,
    Split,
    split_branches,
)


class Sandwich(BlockBuilder):
    """A norm before and after each branch."""

    gain: float = 0.1
    """What the gains of the norms after the branches start at."""

    def build(self, shape: ModelShape, layer: int, attention: Attention) -> nn.Module:
        return SandwichBlock(shape, layer, attention, self.gain)

    def split(self, shape: ModelShape) -> Split:
        return split_branches(shape)


class SandwichBlock(nn.Module):
    def __init__(self, shape: ModelShape, layer: int, attention: Attention, gain: float) -> None:
        super().__init__()
        self.attention, self.mlp = SelfAttention(shape, attention), MLP(shape)
        self.before_attention, self.after_attention, self.before_mlp, self.after_mlp = (Norm(shape) for _ in range(4))
        for norm in (self.after_attention, self.after_mlp):
            norm.initial["weight"] = Normal(mean=gain)
        self.add_attention, self.add_mlp = (Residual(shape.dropout, site=2 * layer + branch) for branch in (1, 2))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """(batch, length, d_model) to the same shape and dtype."""
        x, normed = self.before_attention.fork(x, context)
        mixed = self.after_attention(self.attention(normed, context))
        x, normed = self.add_attention.with_norm(x, mixed, self.before_mlp, context)
        return self.add_mlp(x, self.after_mlp(self.mlp(normed)), context)
