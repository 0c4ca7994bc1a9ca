"""The families that have experts. Their files hold a tensor for each expert, whatever Transformers holds in memory."""
# ruff: noqa: RUF012 (the tables are class variables in the contract)

from typing import Any, ClassVar

from pydantic import PositiveInt

from turnout.api import Architecture, ModelConfig, RecipeKeys
from turnout_plugins.blocks.moe import Moe

_DENSE_KEYS = {key: theirs for key, theirs in Architecture.config_keys.items() if key != "model.d_mlp"}
_COUNTS = ("num_local_experts", "num_experts")
"""Transformers 5 reads either name, and writes another one than version 4 for some families."""


class _Sparse(Architecture):
    """Softmax routing, with no shared expert and no balancing bias."""

    implied = Architecture.implied | {"block.name": "turnout/moe"}
    config_keys = _DENSE_KEYS | {"block.active": "num_experts_per_tok", "block.d_expert": "intermediate_size"}
    layer_names = Architecture.layer_names | {
        "mlp.router": "mlp.gate",
        **{f"mlp.experts.{name}": f"mlp.experts.{{expert}}.{name}_proj" for name in ("gate", "up", "down")},
    }
    count_key: ClassVar[str] = "num_experts"
    """The name of the number of experts that every version of Transformers reads."""
    usual_count: ClassVar[int]

    def read(self, config: ModelConfig) -> RecipeKeys:
        counts = {config.get(key, PositiveInt) for key in _COUNTS if key in config.values} or {self.usual_count}
        if len(counts) > 1:
            raise config.refusal(_COUNTS[0], f"the value of {_COUNTS[1]}")
        return super().read(config) | {"block.experts": counts.pop()}

    def write(self, keys: RecipeKeys) -> dict[str, Any]:
        block = Moe(**{name: keys[f"block.{name}"] for name in Moe.model_fields})
        decided = {"block.d_expert": block.width(keys["model.d_mlp"]), "block.renormalize": block.renormalizes}
        return super().write(keys | decided) | {self.count_key: block.experts}


class Mixtral(_Sparse):
    """Mistral with experts, whose chosen scores are always renormalized."""

    model_type, class_name = "mixtral", "MixtralForCausalLM"
    count_key, usual_count, window_key = "num_local_experts", 8, "sliding_window"
    implied = _Sparse.implied | {"block.renormalize": True}
    defaults = Architecture.defaults | {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_experts_per_tok": 2,
    }
    layer_names = Architecture.layer_names | {
        "mlp.router": "block_sparse_moe.gate",
        "mlp.experts.gate": "block_sparse_moe.experts.{expert}.w1",
        "mlp.experts.down": "block_sparse_moe.experts.{expert}.w2",
        "mlp.experts.up": "block_sparse_moe.experts.{expert}.w3",
    }
    examples = ({"num_local_experts": 4, "intermediate_size": 24, "sliding_window": 5},)


class Qwen3Moe(_Sparse):
    """Qwen3 with experts in all layers but any first ones."""

    model_type, class_name = "qwen3_moe", "Qwen3MoeForCausalLM"
    usual_count, window_key = 128, "sliding_window"
    implied = _Sparse.implied | {"model.qk_norm": "head"}
    config_keys = _Sparse.config_keys | {
        "model.d_mlp": "intermediate_size",
        "block.d_expert": "moe_intermediate_size",
        "block.renormalize": "norm_topk_prob",
    }
    defaults = Architecture.defaults | {
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "sliding_window": 4096,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
    }
    fixed = {"attention_bias": False, "decoder_sparse_step": 1}
    _SIZES: ClassVar[dict[str, Any]] = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    examples = (
        _SIZES,
        _SIZES | {"mlp_only_layers": [0], "norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 5},
    )

    def read(self, config: ModelConfig) -> RecipeKeys:
        dense = set(config.get("mlp_only_layers", list[int] | None, None) or ())
        if dense != set(range(len(dense))):
            raise config.refusal("mlp_only_layers", "dense layers before all others")
        return super().read(config) | {"block.dense_layers": len(dense)}

    def read_window(self, config: ModelConfig) -> int | list[int | None] | None:
        return super().read_window(config) if config.get("use_sliding_window", bool, False) else None

    def write(self, keys: RecipeKeys) -> dict[str, Any]:
        dense = list(range(keys["block.dense_layers"]))
        return super().write(keys) | {"mlp_only_layers": dense, "use_sliding_window": any(keys["model.window"])}


class Olmoe(_Sparse):
    """Llama with experts, and a norm over all heads' queries and keys."""

    model_type, class_name, usual_count = "olmoe", "OlmoeForCausalLM", 64
    implied = _Sparse.implied | {"model.qk_norm": "full"}
    config_keys = _Sparse.config_keys | {"block.renormalize": "norm_topk_prob"}
    defaults = Architecture.defaults | {
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
    }
    fixed = {"attention_bias": False, "clip_qkv": None}
    examples = ({"num_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 24},)
