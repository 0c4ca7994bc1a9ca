"""GPT-NeoX's block, whose attention and MLP both read the block's input."""

from torch import Tensor, nn

from turnout.api import MLP, Attention, Context, ModelShape, Norm, Residual, SelfAttention
from turnout_plugins.blocks.optimized import Optimized


class GPTNeoXBlock(nn.Module):
    def __init__(self, shape: ModelShape, layer: int, attention: Attention) -> None:
        super().__init__()
        self.attention_norm, self.attention = Norm(shape), SelfAttention(shape, attention)
        self.mlp_norm, self.mlp = Norm(shape), MLP(shape)
        self.add_attention, self.add_mlp = (Residual(shape.dropout, site=2 * layer + branch) for branch in (1, 2))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x, for_attention = self.attention_norm.fork(x, context)
        x, for_mlp = self.mlp_norm.fork(x, context)
        x = self.add_attention(x, self.attention(for_attention, context), context)
        out: Tensor = self.add_mlp(x, self.mlp(for_mlp), context)
        return out


class GPTNeoX(Optimized):
    """Attention and the MLP side by side, each behind its own norm, as in GPT-NeoX and Pythia."""

    static = True

    def build(self, shape: ModelShape, layer: int, attention: Attention) -> nn.Module:
        return GPTNeoXBlock(shape, layer, attention)
