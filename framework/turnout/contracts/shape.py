"""The sizes and architecture of a model."""

from dataclasses import dataclass
from typing import Literal

NormKind = Literal["layernorm", "rmsnorm"]
MlpKind = Literal["gelu", "gelu_tanh", "swiglu"]
PositionKind = Literal["learned", "rope"]


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    """A recipe's `model` section with nothing left to decide. Its fields are documented there."""

    n_layers: int
    n_heads: int
    n_kv_heads: int
    d_model: int
    d_mlp: int
    seq_len: int
    max_positions: int
    vocab_size: int
    dropout: float = 0.0
    norm: NormKind = "layernorm"
    norm_eps: float = 1e-5
    mlp: MlpKind = "gelu"
    positions: PositionKind = "learned"
    rope_theta: float = 10_000.0
    bias: bool = True
    tie_embeddings: bool = True
    init_std: float = 0.02

    @property
    def head_dim(self) -> int:
        return self.d_model // self.n_heads

    @property
    def group(self) -> int:
        """Query heads for each key and value head."""
        return self.n_heads // self.n_kv_heads

    @property
    def layer_weights(self) -> int:
        """The elements of one standard block's matrices."""
        attention = 2 * (self.n_heads + self.n_kv_heads) * self.head_dim
        return self.d_model * (attention + (3 if self.mlp == "swiglu" else 2) * self.d_mlp)

    @property
    def matrix_weights(self) -> int:
        """The elements of all matrices: nearly every parameter of a model of standard blocks."""
        rows = (1 if self.tie_embeddings else 2) * self.vocab_size
        rows += self.max_positions if self.positions == "learned" else 0
        return self.n_layers * self.layer_weights + rows * self.d_model

    @property
    def flops_per_token(self) -> int:
        """Matrix arithmetic of forward and backward in standard blocks, with causal attention counted at half."""
        layer = self.layer_weights + self.seq_len * self.d_model
        return 6 * (self.n_layers * layer + self.vocab_size * self.d_model)
