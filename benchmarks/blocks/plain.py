"""A block in plain PyTorch, on `nn.Linear`, `nn.GELU` and `rotate`. It normalizes each branch's output too."""

from torch import Tensor, nn

import turnout
from turnout.api import Attention, BlockBuilder, Context, Dropout, ModelShape, Norm, Normal, rotary_angles, rotate


class Sandwich(BlockBuilder):
    """A norm before and after each branch."""

    gain: float = 0.1
    """What the gains of the norms after the branches start at."""

    def build(self, shape: ModelShape, layer: int, attention: Attention) -> nn.Module:
        return SandwichBlock(shape, layer, attention, self.gain)


class SandwichBlock(nn.Module):
    def __init__(self, shape: ModelShape, layer: int, attention: Attention, gain: float) -> None:
        super().__init__()
        self.shape, self.attention = shape, attention
        width, shared = shape.d_model, shape.n_kv_heads * shape.head_dim
        self.query, self.key, self.value, self.out = (nn.Linear(width, n) for n in (width, shared, shared, width))
        self.mlp = nn.Sequential(nn.Linear(width, shape.d_mlp), nn.GELU(), nn.Linear(shape.d_mlp, width))
        self.before, self.after = (nn.ModuleList([Norm(shape), Norm(shape)]) for _ in range(2))
        for norm in self.after:
            norm.initial["weight"] = Normal(mean=gain)
        self.dropouts = nn.ModuleList(Dropout(shape.dropout, site=2 * layer + branch) for branch in (1, 2))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """(batch, length, d_model) to the same shape and dtype."""
        branches = (lambda normed: self.mix(normed, context), self.mlp)
        for before, branch, after, dropout in zip(self.before, branches, self.after, self.dropouts, strict=True):
            x = x + dropout(after(branch(before(x))), context).to(x.dtype)
        return x

    def mix(self, x: Tensor, context: Context) -> Tensor:
        query, key, value = (
            part(x).unflatten(-1, (-1, self.shape.head_dim)) for part in (self.query, self.key, self.value)
        )
        if self.shape.positions == "rope":
            angles = rotary_angles(context.positions, self.shape.head_dim, self.shape.rope_theta)
            query, key = rotate(query, angles), rotate(key, angles)
        return self.out(self.attention(query, key, value, context).flatten(2))


@turnout.hookimpl
def turnout_block():
    yield turnout.Component("plain", "A norm before and after each branch", Sandwich)
