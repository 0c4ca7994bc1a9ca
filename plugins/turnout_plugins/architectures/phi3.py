"""Phi-3."""

from turnout.api import Architecture, ModelConfig, RecipeKeys


class Phi3(Architecture):
    """Llama with joined projections, and with rotary positions on a part of each head."""

    model_type, class_name = "phi3", "Phi3ForCausalLM"
    defaults = Architecture.defaults | {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    rope_fraction_key, window_key = "partial_rotary_factor", "sliding_window"
    dropouts = ("resid_pdrop",)
    known_code = ("modeling_phi3.Phi3ForCausalLM",)
    layer_names = Architecture.layer_names | {
        "attention.qkv[query]": "self_attn.qkv_proj",
        "attention.qkv[key]": "self_attn.qkv_proj",
        "attention.qkv[value]": "self_attn.qkv_proj",
        "mlp.gate": "mlp.gate_up_proj",
        "mlp.up": "mlp.gate_up_proj",
    }
    examples = ({"sliding_window": 5, "partial_rotary_factor": 0.75},)

    def read_rope(self, config: ModelConfig) -> RecipeKeys:
        # Its only scaling is LongRoPE, for which `yarn` is here an older name.
        for key in ("rope_scaling", "rope_parameters"):
            rope = config.section(key)
            type_key = "rope_type" if "rope_type" in rope.values else "type"
            if rope.get(type_key, default="default") != "default":
                raise rope.refusal(type_key, "default in phi3")
        return super().read_rope(config)
