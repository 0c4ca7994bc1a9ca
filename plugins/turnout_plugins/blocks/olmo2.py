"""OLMo 2's block, which normalizes each branch's output and not its input."""

from torch import Tensor, nn

from turnout.api import MLP, Attention, Context, ModelShape, Norm, Residual, SelfAttention
from turnout_plugins.blocks.optimized import Optimized


class Olmo2Block(nn.Module):
    def __init__(self, shape: ModelShape, layer: int, attention: Attention) -> None:
        super().__init__()
        self.attention, self.after_attention = SelfAttention(shape, attention), Norm(shape)
        self.mlp, self.after_mlp = MLP(shape), Norm(shape)
        self.add_attention, self.add_mlp = (Residual(shape.dropout, site=2 * layer + branch) for branch in (1, 2))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = self.add_attention(x, self.after_attention(self.attention(x, context)), context)
        out: Tensor = self.add_mlp(x, self.after_mlp(self.mlp(x)), context)
        return out


class Olmo2(Optimized):
    """A norm after each branch and none before it, as in OLMo 2, which also has `model.qk_norm: full`."""

    static = True

    def build(self, shape: ModelShape, layer: int, attention: Attention) -> nn.Module:
        return Olmo2Block(shape, layer, attention)
