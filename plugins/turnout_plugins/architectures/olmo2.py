"""OLMo 2."""
# ruff: noqa: RUF012 (the tables are class variables in the contract)

from turnout.api import Architecture


class Olmo2(Architecture):
    """Llama with its norms after the branches, and a norm over all heads' queries and keys."""

    model_type, class_name = "olmo2", "Olmo2ForCausalLM"
    implied = Architecture.implied | {"block.name": "turnout/olmo2", "model.qk_norm": "full"}
    defaults = Architecture.defaults | {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
    fixed = {"attention_bias": False}
    layer_names = Architecture.layer_names | {
        "after_attention": "post_attention_layernorm",
        "after_mlp": "post_feedforward_layernorm",
    }
