"""Gemma 3's language model."""
# ruff: noqa: RUF012 (the tables are class variables in the contract)

from typing import Any

from pydantic import PositiveInt

from turnout.api import Architecture, ModelConfig, RecipeKeys, UserError, read_rope, read_windows, write_windows
from turnout_plugins.architectures.llama import check_width

_KINDS = ("full_attention", "sliding_attention")


class Gemma3Text(Architecture):
    """Norms on both sides of each branch, and layers with a window that have a rotary base of their own."""

    model_type, class_name = "gemma3_text", "Gemma3ForCausalLM"
    implied = Architecture.implied | {"block.name": "turnout/gemma3", "model.qk_norm": "head"}
    config_keys = Architecture.config_keys | {
        "model.mlp": "hidden_activation",
        "block.query_scalar": "query_pre_attn_scalar",
        "block.cap": "final_logit_softcapping",
    }
    defaults = {
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-6,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "final_logit_softcapping": None,
        "rope_theta": 1e6,
    }
    fixed = {"attention_bias": False, "attn_logit_softcapping": None, "use_bidirectional_attention": False}
    layer_names = Architecture.layer_names | {
        "after_attention": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "after_mlp": "post_feedforward_layernorm",
    }
    examples = (
        {
            "sliding_window": 5,
            "sliding_window_pattern": 2,
            "query_pre_attn_scalar": 12,
            "final_logit_softcapping": 3.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    )

    def read(self, config: ModelConfig) -> RecipeKeys:
        check_width(config)
        return super().read(config)

    def read_rope(self, config: ModelConfig) -> RecipeKeys:
        """Transformers 5 has a section for each kind of layer. In Transformers 4 the usual keys are for full ones."""
        by_kind, scaling = config.section("rope_parameters"), config.section("rope_scaling")
        if by_kind.values.keys() - set(_KINDS):
            raise config.refusal("rope_parameters", f"sections for {' and '.join(_KINDS)}")
        full, sliding = map(by_kind.section, _KINDS)
        if scaling.values:
            full = ModelConfig({"rope_type": "default", **full.values, **scaling.values}, scaling.prefix)
        local_base = config.get("rope_local_base_freq", default=10_000)
        keys, local = (
            read_rope(config, full),
            read_rope(ModelConfig({**config.values, "rope_theta": local_base}), sliding),
        )
        if local["model.rope_scaling"] or local["model.rope_fraction"] != 1:
            raise by_kind.refusal("sliding_attention", "plain rotary positions there")
        if full.get("truncate", default=True) is not True:
            raise UserError("truncate is set in a place where Transformers 4 reads it and Transformers 5 does not.")
        return keys | {"block.local_rope_theta": local["model.rope_theta"]}

    def read_window(self, config: ModelConfig) -> list[int | None]:
        period = config.get("sliding_window_pattern", PositiveInt, 6)
        sliding = [(layer + 1) % period != 0 for layer in range(config.n_layers)]
        return read_windows(config, config.get("sliding_window", PositiveInt | None, 4096), sliding)

    def write(self, keys: RecipeKeys) -> dict[str, Any]:
        config = super().write(keys) | write_windows(keys) | {"rope_local_base_freq": keys["block.local_rope_theta"]}
        scalar = keys["block.query_scalar"]
        config["query_pre_attn_scalar"] = keys["model.head_dim"] if scalar == "auto" else scalar
        # Transformers makes the mask of a window even if no layer has one.
        return config | {"sliding_window": config["sliding_window"] or keys["model.max_positions"]}
