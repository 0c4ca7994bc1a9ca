"""Qwen2 and Qwen3."""
# ruff: noqa: RUF012 (the tables are class variables in the contract)

from typing import Any

from pydantic import PositiveInt

from turnout.api import Architecture, ModelConfig, RecipeKeys, read_windows, write_windows


class Qwen2(Architecture):
    """Llama with biases on the queries, keys and values alone. Any layers may have a window."""

    model_type, class_name = "qwen2", "Qwen2ForCausalLM"
    implied = Architecture.implied | {"model.qkv_bias": True}
    defaults = Architecture.defaults | {"num_key_value_heads": 32, "max_position_embeddings": 32_768}
    examples = (
        {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
        {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}},
    )

    def read_window(self, config: ModelConfig) -> list[int | None]:
        used = config.get("use_sliding_window", bool, False)
        window = config.get("sliding_window", PositiveInt | None, 4096) if used else None
        first = config.get("max_window_layers", int, 28)
        return read_windows(config, window, [window is not None and n >= first for n in range(config.n_layers)])

    def write(self, keys: RecipeKeys) -> dict[str, Any]:
        windows = keys["model.window"]
        # Programs that do not read `layer_types` go by the first layer that has a window.
        first = next((layer for layer, window in enumerate(windows) if window), len(windows))
        return (
            super().write(keys) | write_windows(keys) | {"use_sliding_window": any(windows), "max_window_layers": first}
        )


class Qwen3(Qwen2):
    """Qwen2 without those biases, and with a norm on each head's queries and keys."""

    model_type, class_name = "qwen3", "Qwen3ForCausalLM"
    implied = Architecture.implied | {"model.qk_norm": "head"}
    defaults = Qwen2.defaults | {"head_dim": 128}
    fixed = {"attention_bias": False}
