"""The standard block on the public layers, which fuse what they can."""

from torch import Tensor, nn

from turnout.api import (
    MLP,
    STANDARD_LAYOUT,
    Attention,
    BlockBuilder,
    Context,
    Device,
    ModelShape,
    Norm,
    Residual,
    SelfAttention,
    Split,
    split_branches,
)


class OptimizedBlock(nn.Module):
    def __init__(self, shape: ModelShape, layer: int, attention: Attention) -> None:
        super().__init__()
        self.attention_norm, self.attention = Norm(shape), SelfAttention(shape, attention)
        self.mlp_norm, self.mlp = Norm(shape), MLP(shape)
        self.add_attention = Residual(shape.dropout, site=2 * layer + 1)
        self.add_mlp = Residual(shape.dropout, site=2 * layer + 2)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x, normed = self.attention_norm.fork(x, context)
        x, normed = self.add_attention.with_norm(x, self.attention(normed, context), self.mlp_norm, context)
        out: Tensor = self.add_mlp(x, self.mlp(normed), context)
        return out


class Optimized(BlockBuilder):
    """The standard block on fused kernels, with the same parameters under the same names."""

    layout = STANDARD_LAYOUT

    def build(self, shape: ModelShape, layer: int, attention: Attention) -> nn.Module:
        return OptimizedBlock(shape, layer, attention)

    def split(self, shape: ModelShape) -> Split:
        return split_branches(shape)

    def prefers_compile(self, device: Device) -> bool:
        """Kernels that fuse leave the compiler nothing to do."""
        return not self.runs_on.overrides("add_norm") and super().prefers_compile(device)
