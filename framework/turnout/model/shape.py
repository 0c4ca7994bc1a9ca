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
    def flops_per_token(self) -> int:
        """Matrix arithmetic of forward and backward in the standard block, causal attention counted at half."""
        projections = 2 * self.d_model * (self.n_heads + self.n_kv_heads) * self.head_dim
        mlp = (3 if self.mlp == "swiglu" else 2) * self.d_model * self.d_mlp
        attention = self.seq_len * self.d_model
        return 6 * (self.n_layers * (projections + mlp + attention) + self.vocab_size * self.d_model)
