"""Llama, and the families that differ from it by a few keys."""

from typing import Any

from pydantic import PositiveInt

from turnout.api import Architecture, ModelConfig, RecipeKeys, UserError, read_windows, write_windows


def check_width(config: ModelConfig) -> None:
    """Some families refuse a width that their heads do not divide, even where a head has its own size."""
    if config.get("hidden_size", PositiveInt) % config.get("num_attention_heads", PositiveInt):
        raise UserError("hidden_size is not a multiple of num_attention_heads, as Transformers requires.")


class Llama(Architecture):
    """RMSNorm, rotary positions and a gated MLP, with biases in all projections or in none."""

    model_type, class_name = "llama", "LlamaForCausalLM"
    config_keys = Architecture.config_keys | {"model.bias": "attention_bias"}
    defaults = Architecture.defaults | {"max_position_embeddings": 2048, "attention_bias": False, "mlp_bias": False}
    examples = (
        {
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 16,
            }
        },
    )

    def read(self, config: ModelConfig) -> RecipeKeys:
        if config.get("attention_bias", bool) != config.get("mlp_bias", bool):
            raise UserError("attention_bias and mlp_bias differ, and Turnout has those biases everywhere or nowhere.")
        check_width(config)
        return super().read(config)

    def write(self, keys: RecipeKeys) -> dict[str, Any]:
        biased = keys["model.bias"] or keys["model.qkv_bias"]
        return super().write(keys) | {"attention_bias": biased, "mlp_bias": biased}


class Mistral(Architecture):
    """Llama without biases, and with one window for all layers."""

    model_type, class_name = "mistral", "MistralForCausalLM"
    defaults = Architecture.defaults | {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
    }
    window_key = "sliding_window"
    examples = ({"sliding_window": 5},)

    def read(self, config: ModelConfig) -> RecipeKeys:
        # Even a null there makes Transformers load another family.
        if "layer_types" in config.values:
            raise config.refusal("layer_types", "mistral's one window for all layers")
        return super().read(config)


class Arcee(Llama):
    """Llama with no gate in its MLP."""

    model_type, class_name = "arcee", "ArceeForCausalLM"
    defaults = Llama.defaults | {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "hidden_act": "relu2"}
    mlps = ("gelu", "gelu_tanh")
    examples = ({"hidden_act": "gelu"},)


class SmolLM3(Llama):
    """Llama with some layers that have no rotary positions, and may have a window."""

    model_type, class_name = "smollm3", "SmolLM3ForCausalLM"
    defaults = Llama.defaults | {
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }
    examples = ({"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5},)

    def read(self, config: ModelConfig) -> RecipeKeys:
        return super().read(config) | {"model.rope_layers": _rotating(config)}

    def read_window(self, config: ModelConfig) -> list[int | None]:
        window = config.get("sliding_window", PositiveInt | None, None)
        used = window is not None and config.get("use_sliding_window", bool, False)
        return read_windows(config, window, [used and not rotates for rotates in _rotating(config)])

    def write(self, keys: RecipeKeys) -> dict[str, Any]:
        own = {"no_rope_layers": list(map(int, keys["model.rope_layers"]))}
        return super().write(keys) | write_windows(keys) | own | {"use_sliding_window": any(keys["model.window"])}


def _rotating(config: ModelConfig) -> list[bool]:
    """Despite its name, `no_rope_layers` has a 1 for each layer that has rotary positions."""
    listed: list[bool] | None = config.get("no_rope_layers", list[bool] | None, None)
    if listed is None:
        interval = config.get("no_rope_layer_interval", PositiveInt, 4)
        return [(layer + 1) % interval != 0 for layer in range(config.n_layers)]
    if len(listed) < config.n_layers:
        raise config.refusal("no_rope_layers", f"a value for each of the {config.n_layers} layers")
    return listed[: config.n_layers]
