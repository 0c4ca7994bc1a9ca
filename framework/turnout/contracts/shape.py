"""The sizes and architecture of a model."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt, with_config

NormKind = Literal["layernorm", "rmsnorm"]
MlpKind = Literal["gelu", "gelu_tanh", "swiglu", "geglu"]
QkNormKind = Literal["none", "head", "full"]
PositionKind = Literal["learned", "rope"]
GATED = ("swiglu", "geglu")
"""The MLPs that have a `gate` projection."""


@with_config(ConfigDict(extra="forbid", allow_inf_nan=False))
@dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """How rotary frequencies are lowered for a longer context than a model was first trained on."""

    type: Literal["linear", "llama3", "yarn"]
    factor: Annotated[float, Field(ge=1)]
    original_length: PositiveInt | None = None
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    attention_factor: PositiveFloat | None = None
    truncate: bool = True

    def __post_init__(self) -> None:
        used = _SCALING_KEYS[self.type]
        for key, value in vars(self).items():
            if key not in ("type", "factor", *used) and value != getattr(RopeScaling, key):
                raise ValueError(f"the type {self.type} has no use for {key}")
        if used and self.original_length is None:
            raise ValueError(f"the type {self.type} needs original_length")
        if self.low_freq_factor >= self.high_freq_factor:
            raise ValueError("low_freq_factor must be below high_freq_factor")


_SCALING_KEYS = {
    "linear": (),
    "llama3": ("original_length", "low_freq_factor", "high_freq_factor"),
    "yarn": ("original_length", "beta_fast", "beta_slow", "attention_factor", "truncate"),
}


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    """A recipe's `model` section with nothing left to decide. Its fields are documented there.

    A new field has a default that keeps the model as it was, which is what a saved run without it then gets.
    """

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
    head_dim: int = 0
    """`d_model // n_heads` if it is left out."""
    qk_norm: QkNormKind = "none"
    qkv_bias: bool | None = None
    """None where it follows `bias`."""
    rope_scaling: RopeScaling | None = None
    rope_fraction: float = 1.0
    rope_layers: tuple[bool, ...] = (True,)
    window: int | tuple[int | None, ...] | None = None

    def __post_init__(self) -> None:
        """Give each model one spelling, whether it comes from a recipe, from JSON or from code."""
        scaling: Any = self.rope_scaling
        window = _period(self.window if isinstance(self.window, list | tuple) else [self.window])
        settled = {
            "head_dim": self.head_dim or self.d_model // self.n_heads,
            "qkv_bias": None if self.qkv_bias == self.bias else self.qkv_bias,
            "rope_scaling": RopeScaling(**scaling) if isinstance(scaling, dict) else scaling,
            "rope_layers": _period(self.rope_layers),
            "window": window[0] if len(window) == 1 else window,
        }
        for name, value in settled.items():
            object.__setattr__(self, name, value)

    def to_dict(self) -> dict[str, Any]:
        """As JSON values, which are also a recipe's `model` section."""
        fields: dict[str, Any] = json.loads(json.dumps(asdict(self)))
        return fields | {"qkv_bias": self.has_qkv_bias}

    def window_of(self, layer: int) -> int | None:
        """The most tokens that a query in this layer sees, itself included."""
        return self.window[layer % len(self.window)] if isinstance(self.window, tuple) else self.window

    def rotates(self, layer: int) -> bool:
        """Whether this layer has rotary positions."""
        return self.positions == "rope" and self.rope_layers[layer % len(self.rope_layers)]

    @property
    def rotary_dim(self) -> int:
        """How many of a head's features are rotated."""
        return int(self.head_dim * self.rope_fraction)

    @property
    def has_qkv_bias(self) -> bool:
        return self.bias if self.qkv_bias is None else self.qkv_bias

    @property
    def group(self) -> int:
        """Query heads for each key and value head."""
        return self.n_heads // self.n_kv_heads

    @property
    def matrix_weights(self) -> int:
        """About the parameters of a model of standard blocks, for a mesh to choose its defaults by."""
        attention = 2 * (self.n_heads + self.n_kv_heads) * self.head_dim
        layer = attention + (3 if self.mlp in GATED else 2) * self.d_mlp
        rows = (1 if self.tie_embeddings else 2) * self.vocab_size
        rows += self.max_positions if self.positions == "learned" else 0
        return (self.n_layers * layer + rows) * self.d_model


def _period[Item](pattern: Sequence[Item]) -> tuple[Item, ...]:
    """The shortest list that repeats to this one."""
    items = tuple(pattern)
    return next(items[:size] for size in range(1, len(items) + 1) if items[:size] * (len(items) // size) == items)
