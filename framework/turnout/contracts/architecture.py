"""An architecture maps one Transformers `model_type` to recipe keys and parameter names, both ways."""

import json
from typing import Any, ClassVar

from pydantic import PositiveInt

from turnout.base.errors import UserError
from turnout.contracts.model_config import ModelConfig, RecipeKeys, read_rope, write_rope
from turnout.contracts.options import Options
from turnout.contracts.shape import MlpKind

_ACTIVATIONS: dict[MlpKind, tuple[str, ...]] = {
    "gelu": ("gelu", "gelu_python"),
    "gelu_tanh": ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"),
    "swiglu": ("silu", "swish"),
    "geglu": ("gelu_pytorch_tanh", "gelu_new", "gelu_python_tanh", "gelu_fast", "gelu_accurate"),
}
"""Transformers' names for each function. Export writes the first."""
_FIXED_IN_ALL: dict[str, Any] = {
    "is_causal": True,
    "quantization_config": None,
    "rope_interleaved": False,
    "pruned_heads": {},
    "per_layer_config": None,
    "attention_chunk_size": None,
}


class Architecture(Options):
    """The contract of the `architecture` kind. The tables start as Llama's, from which most families differ little.

    An export is read back before it is written, and refused if that gives another model. So `write` need not check.
    """

    model_type: ClassVar[str]
    """As `config.json` has it. **Required.**"""
    class_name: ClassVar[str]
    """Transformers' class for causal language modelling. **Required.**"""

    implied: ClassVar[RecipeKeys] = {
        "block.name": "turnout/optimized",
        "model.norm": "rmsnorm",
        "model.positions": "rope",
        "model.bias": False,
    }
    """The recipe keys that are the same for the whole family. Any that nothing sets have a recipe's defaults."""
    other_blocks: ClassVar[tuple[str, ...]] = ()
    """Blocks that `read` may name in place of the implied one. Export tries only those that name its block."""
    config_keys: ClassVar[dict[str, str]] = {
        "model.n_layers": "num_hidden_layers",
        "model.n_heads": "num_attention_heads",
        "model.n_kv_heads": "num_key_value_heads",
        "model.head_dim": "head_dim",
        "model.d_model": "hidden_size",
        "model.d_mlp": "intermediate_size",
        "model.max_positions": "max_position_embeddings",
        "model.vocab_size": "vocab_size",
        "model.norm_eps": "rms_norm_eps",
        "model.mlp": "hidden_act",
        "model.tie_embeddings": "tie_word_embeddings",
    }
    """The config key that holds each `model` key or `block` option. `model.mlp` goes by its activation's name."""
    defaults: ClassVar[dict[str, Any]] = {
        "num_key_value_heads": None,
        "head_dim": None,
        "rms_norm_eps": 1e-6,
        "hidden_act": "silu",
        "tie_word_embeddings": False,
    }
    """What Transformers takes for a key that a config leaves out."""
    fixed: ClassVar[dict[str, Any]] = {}
    """Config keys of which one value is implemented. Import refuses any other, and export writes that one."""
    mlps: ClassVar[tuple[MlpKind, ...]] = ("swiglu", "geglu")
    """The values of `model.mlp` that the family can have."""
    rope_fraction_key: ClassVar[str | None] = None
    """The config key of `model.rope_fraction`, if the family can rotate a part of each head."""
    window_key: ClassVar[str | None] = None
    """The config key of `model.window`, if the family has one window for all layers."""
    dropouts: ClassVar[tuple[str, ...]] = ()
    """The config keys that export sets to `model.dropout`."""
    known_code: ClassVar[tuple[str, ...]] = ()
    """Classes that `auto_map` may name, because they are copies of Transformers' own. No such code is ever run."""

    trunk: ClassVar[str] = "model"
    """What the names of all tensors but the head's start with."""
    layers: ClassVar[str] = "layers"
    """The trunk's list of layers."""
    head: ClassVar[str] = "lm_head"
    """The output projection."""
    names: ClassVar[dict[str, str]] = {"tokens": "embed_tokens", "norm": "norm"}
    """Its name within the trunk for `tokens`, `positions` and `norm`."""
    layer_names: ClassVar[dict[str, str]] = {
        "attention_norm": "input_layernorm",
        "attention.qkv[query]": "self_attn.q_proj",
        "attention.qkv[key]": "self_attn.k_proj",
        "attention.qkv[value]": "self_attn.v_proj",
        "attention.query_norm": "self_attn.q_norm",
        "attention.key_norm": "self_attn.k_norm",
        "attention.out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "mlp.gate": "mlp.gate_proj",
        "mlp.up": "mlp.up_proj",
        "mlp.down": "mlp.down_proj",
    }
    """Its name within a layer for each module or parameter that the block may have. `[query]`, `[key]` and `[value]`
    pick those rows of a packed projection. Entries with the same name are joined by rows, in this order. A name
    with `{expert}` in it stands for one tensor for each matrix of a stack."""
    transposed: ClassVar[bool] = False
    """Whether a layer's matrices are stored as (inputs, outputs)."""
    unused: ClassVar[tuple[str, ...]] = (".rotary_emb.inv_freq",)
    """How the names of tensors end that older versions of Transformers saved, and that it no longer reads."""

    examples: ClassVar[tuple[dict[str, Any], ...]] = ({},)
    """Config values for the small models that `turnout plugins verify` builds, beyond their sizes."""

    def read(self, config: ModelConfig) -> RecipeKeys:
        """The `model` keys, the block's name and its options. Raises `UserError` for what is not implemented."""
        code = config.section("auto_map").get("AutoModelForCausalLM", str | None, None)
        if code is not None and code.rpartition("--")[2] not in self.known_code:
            raise UserError("auto_map says that the model needs code of its own, which Turnout never runs.")
        for key, value in (_FIXED_IN_ALL | self.fixed).items():
            if (config.get(key, default=value) or None) != (value or None):
                raise config.refusal(key, json.dumps(value))
        keys = self.implied | {ours: config.get(theirs) for ours, theirs in self.config_keys.items()}
        if (activation := self.config_keys.get("model.mlp")) is not None:
            keys["model.mlp"] = next((mlp for mlp in self.mlps if keys["model.mlp"] in _ACTIVATIONS[mlp]), None)
            if keys["model.mlp"] is None:
                raise config.refusal(activation, ", ".join(name for mlp in self.mlps for name in _ACTIVATIONS[mlp]))
        if keys.get("model.positions") == "rope":
            keys |= self.read_rope(config)
            if self.rope_fraction_key is None and keys["model.rope_fraction"] != 1:
                raise UserError(f"partial_rotary_factor is not 1, and {self.model_type} rotates whole heads.")
        return keys | {"model.window": self.read_window(config)}

    def read_rope(self, config: ModelConfig) -> RecipeKeys:
        """The part of `read` that gives the keys of rotary positions."""
        return read_rope(config)

    def read_window(self, config: ModelConfig) -> int | list[int | None] | None:
        """The part of `read` that gives `model.window`. One that covers all of the model's positions is none."""
        key = self.window_key or "sliding_window"
        window: int | None = config.get(key, PositiveInt | None, None)
        if window is None or window >= config.get(self.config_keys["model.max_positions"], PositiveInt):
            return None
        if self.window_key is None:
            raise config.refusal(key, f"attention over all positions in {self.model_type}")
        return window

    def write(self, keys: RecipeKeys) -> dict[str, Any]:
        """The config, from all `model` keys and `block` options. `window` and `rope_layers` have a value a layer."""
        values = keys | {"model.mlp": _ACTIVATIONS[keys["model.mlp"]][0]}
        config = {theirs: values[ours] for ours, theirs in self.config_keys.items()}
        config |= dict.fromkeys(self.dropouts, keys["model.dropout"]) | self.fixed
        if self.implied.get("model.positions") == "rope":
            config |= write_rope(keys)
        if self.rope_fraction_key is not None:
            config[self.rope_fraction_key] = keys["model.rope_fraction"]
        if self.window_key is not None:
            config[self.window_key] = keys["model.window"][0]
        return config
