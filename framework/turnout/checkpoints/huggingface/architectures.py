"""The Transformers architectures that compute what the standard block does, described as data."""

from dataclasses import dataclass, field, replace
from typing import Any

from turnout.base.errors import UserError
from turnout.contracts.shape import MlpKind, ModelShape, NormKind, PositionKind


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """One `model_type`. Import and export read the same description, so whatever is written can be read back."""

    model_type: str
    class_name: str
    norm: NormKind
    positions: PositionKind
    mlps: tuple[MlpKind, ...]
    bias: bool | tuple[str, ...]
    """Whether its projections have biases, or the config keys that say so together. Its LayerNorms always do."""
    keys: dict[str, str]
    """The config key for each field of a `ModelShape`."""
    repeats: dict[str, str] = field(default_factory=dict)
    """Config keys that other programs read, each with the key whose value it repeats."""
    defaults: dict[str, Any]
    """What Transformers takes for a key that a config leaves out."""
    fixed: dict[str, Any] = field(default_factory=dict)
    """Config keys of which Turnout implements one value."""
    dropouts: dict[str, bool]
    """Its dropout keys, and whether Turnout has dropout in that place."""
    trunk: str = "model"
    layers: str = "layers"
    modules: dict[str, str | tuple[str, str, str]]
    """Its name for each of ours, inside the trunk or a layer. Three names are the queries, keys and values."""
    transposed: bool = False
    """Whether a layer's matrices are stored as (inputs, outputs)."""

    def expresses(self, shape: ModelShape) -> bool:
        """Whether it can give the shape's logits, if need be with biases of zero and with key heads repeated."""
        same_kinds = (shape.norm, shape.positions) == (self.norm, self.positions) and shape.mlp in self.mlps
        return same_kinds and (self.bias is not False or not shape.bias)


_GELUS: tuple[MlpKind, ...] = ("gelu", "gelu_tanh")

_GPT2 = Architecture(
    model_type="gpt2",
    class_name="GPT2LMHeadModel",
    norm="layernorm",
    positions="learned",
    mlps=_GELUS,
    bias=True,
    keys={
        "n_layers": "n_layer",
        "n_heads": "n_head",
        "d_model": "n_embd",
        "d_mlp": "n_inner",
        "max_positions": "n_positions",
        "vocab_size": "vocab_size",
        "norm_eps": "layer_norm_epsilon",
        "mlp": "activation_function",
        "tie_embeddings": "tie_word_embeddings",
    },
    repeats={"n_ctx": "n_positions"},  # For conversion to GGUF.
    defaults={
        "n_inner": None,
        "layer_norm_epsilon": 1e-5,
        "activation_function": "gelu_new",
        "tie_word_embeddings": True,
    },
    fixed={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    dropouts={"embd_pdrop": True, "resid_pdrop": True, "attn_pdrop": False},
    trunk="transformer",
    layers="h",
    modules={
        "tokens": "wte",
        "positions": "wpe",
        "attention_norm": "ln_1",
        "attention.qkv": "attn.c_attn",
        "attention.out": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
        "norm": "ln_f",
    },
    transposed=True,
)

_LLAMA = Architecture(
    model_type="llama",
    class_name="LlamaForCausalLM",
    norm="rmsnorm",
    positions="rope",
    mlps=("swiglu",),
    bias=("attention_bias", "mlp_bias"),
    keys={
        "n_layers": "num_hidden_layers",
        "n_heads": "num_attention_heads",
        "n_kv_heads": "num_key_value_heads",
        "d_model": "hidden_size",
        "d_mlp": "intermediate_size",
        "max_positions": "max_position_embeddings",
        "vocab_size": "vocab_size",
        "norm_eps": "rms_norm_eps",
        "mlp": "hidden_act",
        "tie_embeddings": "tie_word_embeddings",
    },
    defaults={
        "num_key_value_heads": None,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "hidden_act": "silu",
        "tie_word_embeddings": False,
        "attention_bias": False,
        "mlp_bias": False,
    },
    dropouts={"attention_dropout": False},
    modules={
        "tokens": "embed_tokens",
        "attention_norm": "input_layernorm",
        "attention.qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "attention.out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "mlp.gate": "mlp.gate_proj",
        "mlp.up": "mlp.up_proj",
        "mlp.down": "mlp.down_proj",
        "norm": "norm",
    },
)

_MISTRAL = replace(
    _LLAMA,
    model_type="mistral",
    class_name="MistralForCausalLM",
    bias=False,
    defaults={"rms_norm_eps": 1e-6, "hidden_act": "silu", "tie_word_embeddings": False, "sliding_window": 4096},
)

_ARCEE = replace(
    _LLAMA,
    model_type="arcee",
    class_name="ArceeForCausalLM",
    mlps=_GELUS,
    defaults={},
)

_STARCODER2 = replace(
    _LLAMA,
    model_type="starcoder2",
    class_name="Starcoder2ForCausalLM",
    norm="layernorm",
    mlps=_GELUS,
    bias=("use_bias",),
    keys=_LLAMA.keys | {"norm_eps": "norm_epsilon"},
    defaults={"tie_word_embeddings": True},
    dropouts={"embedding_dropout": True, "residual_dropout": True, "attention_dropout": False},
    modules=_LLAMA.modules | {"mlp.up": "mlp.c_fc", "mlp.down": "mlp.c_proj"},
)

_STABLELM = replace(
    _LLAMA,
    model_type="stablelm",
    class_name="StableLmForCausalLM",
    norm="layernorm",
    bias=False,
    keys=_LLAMA.keys | {"norm_eps": "layer_norm_eps"},
    defaults={"partial_rotary_factor": 0.25},
    fixed={"partial_rotary_factor": 1.0, "use_qkv_bias": False, "qk_layernorm": False, "use_parallel_residual": False},
)

ARCHITECTURES = {each.model_type: each for each in (_GPT2, _LLAMA, _MISTRAL, _ARCEE, _STARCODER2, _STABLELM)}
"""The best known first."""


def architecture_for(shape: ModelShape) -> Architecture:
    """The best-known architecture that gives this shape's logits."""
    for architecture in ARCHITECTURES.values():
        if architecture.expresses(shape):
            return architecture
    remedy = "norm=layernorm and a gelu mlp, or positions=rope"
    if shape.positions == "rope":
        remedy = "bias=false, norm=rmsnorm or a gelu mlp"
    raise UserError(
        f"Export knows no Transformers architecture with norm={shape.norm}, mlp={shape.mlp}, "
        f"positions={shape.positions} and bias={str(shape.bias).lower()}. A model with {remedy} can be exported. "
        "This one still works with eval, generate and model.init_from."
    )
