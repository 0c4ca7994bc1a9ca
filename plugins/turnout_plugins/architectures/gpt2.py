"""GPT-2."""
# ruff: noqa: RUF012 (the tables are class variables in the contract)

from typing import Any

from turnout.api import Architecture, RecipeKeys


class GPT2(Architecture):
    """Learned positions, LayerNorm and biases. Grouped key and value heads are exported repeated."""

    model_type, class_name = "gpt2", "GPT2LMHeadModel"
    implied = Architecture.implied | {"model.norm": "layernorm", "model.positions": "learned", "model.bias": True}
    config_keys = {
        "model.n_layers": "n_layer",
        "model.n_heads": "n_head",
        "model.d_model": "n_embd",
        "model.d_mlp": "n_inner",
        "model.max_positions": "n_positions",
        "model.vocab_size": "vocab_size",
        "model.norm_eps": "layer_norm_epsilon",
        "model.mlp": "activation_function",
        "model.tie_embeddings": "tie_word_embeddings",
    }
    defaults = {
        "n_inner": None,
        "layer_norm_epsilon": 1e-5,
        "activation_function": "gelu_new",
        "tie_word_embeddings": True,
    }
    fixed = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False}
    mlps = ("gelu", "gelu_tanh")
    dropouts = ("embd_pdrop", "resid_pdrop")

    trunk, layers, transposed = "transformer", "h", True
    names = {"tokens": "wte", "positions": "wpe", "norm": "ln_f"}
    layer_names = {
        "attention_norm": "ln_1",
        "attention.qkv[query]": "attn.c_attn",
        "attention.qkv[key]": "attn.c_attn",
        "attention.qkv[value]": "attn.c_attn",
        "attention.out": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
    }
    unused = (".attn.bias", ".attn.masked_bias")

    def write(self, keys: RecipeKeys) -> dict[str, Any]:
        # Conversion to GGUF reads `n_ctx`. Attention has no dropout here, and by default has some there.
        return super().write(keys) | {"n_ctx": keys["model.max_positions"], "attn_pdrop": 0.0}
