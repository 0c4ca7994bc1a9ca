"""The families that have Llama's names, and LayerNorm in place of RMSNorm."""
# ruff: noqa: RUF012 (the tables are class variables in the contract)

from typing import Any

from turnout.api import Architecture, RecipeKeys


class StarCoder2(Architecture):
    """Rotary positions, and an MLP without a gate."""

    model_type, class_name = "starcoder2", "Starcoder2ForCausalLM"
    implied = Architecture.implied | {"model.norm": "layernorm"}
    config_keys = Architecture.config_keys | {"model.norm_eps": "norm_epsilon", "model.bias": "use_bias"}
    defaults = {
        "num_key_value_heads": 2,
        "head_dim": None,
        "max_position_embeddings": 4096,
        "norm_epsilon": 1e-5,
        "hidden_act": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "use_bias": True,
    }
    mlps = ("gelu", "gelu_tanh")
    window_key = "sliding_window"
    dropouts = ("embedding_dropout", "residual_dropout")
    layer_names = Architecture.layer_names | {"mlp.up": "mlp.c_fc", "mlp.down": "mlp.c_proj"}
    examples = ({"sliding_window": 5},)

    def write(self, keys: RecipeKeys) -> dict[str, Any]:
        return super().write(keys) | {"use_bias": keys["model.bias"] or keys["model.qkv_bias"]}


class StableLM(Architecture):
    """A gated MLP without biases. Its norms always have them, so only a model in which they are zero is imported."""

    model_type, class_name = "stablelm", "StableLmForCausalLM"
    implied = StarCoder2.implied
    config_keys = {ours: theirs for ours, theirs in Architecture.config_keys.items() if ours != "model.head_dim"} | {
        "model.norm_eps": "layer_norm_eps",
        "model.qkv_bias": "use_qkv_bias",
    }
    defaults = Architecture.defaults | {
        "num_key_value_heads": 32,
        "max_position_embeddings": 4096,
        "layer_norm_eps": 1e-5,
        "partial_rotary_factor": 0.25,
        "use_qkv_bias": False,
    }
    fixed = {"qk_layernorm": False, "use_parallel_residual": False}
    rope_fraction_key = "partial_rotary_factor"
