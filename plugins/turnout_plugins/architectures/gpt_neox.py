"""GPT-NeoX, which Pythia is."""
# ruff: noqa: RUF012 (the tables are class variables in the contract)

from typing import Any

from turnout.api import Architecture, ModelConfig, RecipeKeys

_PARALLEL = "turnout/gpt_neox"


class GPTNeoX(Architecture):
    """LayerNorm, biases, rotary positions on a part of each head, and branches that run side by side or in turn."""

    model_type, class_name = "gpt_neox", "GPTNeoXForCausalLM"
    implied = Architecture.implied | {"model.norm": "layernorm", "model.bias": True}
    other_blocks = (_PARALLEL,)
    config_keys = {
        ours: theirs
        for ours, theirs in Architecture.config_keys.items()
        if ours not in ("model.n_kv_heads", "model.head_dim")
    } | {"model.norm_eps": "layer_norm_eps"}
    defaults = {
        "max_position_embeddings": 2048,
        "layer_norm_eps": 1e-5,
        "hidden_act": "gelu",
        "tie_word_embeddings": False,
    }
    fixed = {"attention_bias": True}
    mlps = ("gelu", "gelu_tanh")
    rope_fraction_key = "rotary_pct"
    dropouts = ("hidden_dropout",)

    trunk, head = "gpt_neox", "embed_out"
    names = {"tokens": "embed_in", "norm": "final_layer_norm"}
    layer_names = {
        "attention_norm": "input_layernorm",
        "attention.qkv": "attention.query_key_value",
        "attention.out": "attention.dense",
        "mlp_norm": "post_attention_layernorm",
        "mlp.up": "mlp.dense_h_to_4h",
        "mlp.down": "mlp.dense_4h_to_h",
    }
    unused = (*Architecture.unused, ".attention.bias", ".attention.masked_bias")

    def read(self, config: ModelConfig) -> RecipeKeys:
        parallel = config.get("use_parallel_residual", bool, True)
        return super().read(config) | ({"block.name": _PARALLEL} if parallel else {})

    def read_rope(self, config: ModelConfig) -> RecipeKeys:
        # Transformers 4 writes both pairs of names, and both versions read this family's own.
        usual = {
            "rope_theta": config.get("rotary_emb_base", default=10_000),
            "partial_rotary_factor": config.get("rotary_pct", default=0.25),
        }
        return super().read_rope(ModelConfig({**config.values, **usual}))

    def write(self, keys: RecipeKeys) -> dict[str, Any]:
        own = {"rotary_emb_base": keys["model.rope_theta"], "use_parallel_residual": keys["block.name"] == _PARALLEL}
        return super().write(keys) | own
