"""The pre-norm GPT block in plain PyTorch: the reference for every other."""

from torch import Tensor, nn
from torch.nn import functional as F

from turnout.api import (
    STANDARD_LAYOUT,
    Attention,
    BlockBuilder,
    Context,
    Dropout,
    ModelShape,
    Norm,
    Split,
    input_projection,
    output_projection,
    rotary_angles,
    rotate,
    split_branches,
    unpack,
)


class PlainAttention(nn.Module):
    """(batch, length, d_model) to the same shape."""

    def __init__(self, shape: ModelShape, attend: Attention) -> None:
        super().__init__()
        self.shape, self.attend = shape, attend
        self.qkv = input_projection((shape.n_heads + 2 * shape.n_kv_heads) * shape.head_dim, shape)
        self.out = output_projection(shape.d_model, shape)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        shape = self.shape
        query, key, value = unpack(self.qkv(x).unflatten(-1, (-1, shape.group + 2, shape.head_dim)))
        if shape.positions == "rope":
            angles = rotary_angles(context.positions, shape.head_dim, shape.rope_theta)
            query, key = rotate(query, angles), rotate(key, angles)
        out: Tensor = self.out(self.attend(query, key, value, context).flatten(2))
        return out


class PlainMLP(nn.Module):
    """(batch, length, d_model) to the same shape."""

    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.approximate = "tanh" if shape.mlp == "gelu_tanh" else "none"
        self.gate = input_projection(shape.d_mlp, shape) if shape.mlp == "swiglu" else None
        self.up, self.down = input_projection(shape.d_mlp, shape), output_projection(shape.d_mlp, shape)

    def forward(self, x: Tensor) -> Tensor:
        up = self.up(x)
        hidden = F.gelu(up, approximate=self.approximate) if self.gate is None else F.silu(self.gate(x)) * up
        out: Tensor = self.down(hidden)
        return out


class StandardBlock(nn.Module):
    def __init__(self, shape: ModelShape, layer: int, attention: Attention) -> None:
        super().__init__()
        self.attention_norm, self.attention = Norm(shape), PlainAttention(shape, attention)
        self.mlp_norm, self.mlp = Norm(shape), PlainMLP(shape)
        self.attention_dropout = Dropout(shape.dropout, site=2 * layer + 1)
        self.mlp_dropout = Dropout(shape.dropout, site=2 * layer + 2)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = x + self.attention_dropout(self.attention(self.attention_norm(x), context), context).to(x.dtype)
        out: Tensor = x + self.mlp_dropout(self.mlp(self.mlp_norm(x)), context).to(x.dtype)
        return out


class Standard(BlockBuilder):
    """A pre-norm GPT block in plain PyTorch."""

    kernels: str = "reference"
    """A `kernels` component for its projections, norms and attention. As the reference block, it takes none unasked."""

    layout = STANDARD_LAYOUT

    def build(self, shape: ModelShape, layer: int, attention: Attention) -> nn.Module:
        return StandardBlock(shape, layer, attention)

    def split(self, shape: ModelShape) -> Split:
        return split_branches(shape)
