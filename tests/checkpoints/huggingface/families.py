"""A seeded spread of settings for each family, with windows and original lengths well below `LENGTH`."""

import copy
import random

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3", "phi3", "olmo2", "gpt_neox", "gemma3_text")
LENGTH = 40
_ORIGINAL = {"original_max_position_embeddings": 16}
_SCALINGS = [
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_ORIGINAL},
    {"rope_type": "yarn", "factor": 4.0, **_ORIGINAL},
    {"type": "linear", "factor": 2.5},
    None,
    {"rope_type": "yarn", "factor": 4.0, "beta_fast": 2, "beta_slow": 0.1, "mscale": 1, "mscale_all_dim": 0.5},
    {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.3, **_ORIGINAL},
]


def draw(family, seed):
    """Config values as Transformers 4 writes them."""
    pick = random.Random(f"{family} {seed}").choice
    layers, window = pick([3, 4]), pick([3, 7, 12])
    types = [pick(["sliding_attention", "full_attention"]) for _ in range(layers)]
    common = {
        "num_hidden_layers": layers,
        "hidden_size": pick([32, 64]),
        "intermediate_size": pick([24, 40]),
        "num_attention_heads": 4,
        "max_position_embeddings": 64,
        "tie_word_embeddings": pick([False, True]),
        "rope_scaling": copy.copy(_SCALINGS[(FAMILIES.index(family) + seed) % len(_SCALINGS)]),
        "pad_token_id": None,
    }
    if family == "gpt_neox":
        return common | {
            "rotary_pct": pick([0.25, 0.5, 1.0]),
            "rotary_emb_base": pick([50, 10_000]),
            "use_parallel_residual": seed % 2 == 0,
            "hidden_act": pick(["gelu", "gelu_fast"]),
            "layer_norm_eps": pick([1e-5, 1e-2]),
        }
    common |= {"num_key_value_heads": pick([2, 4]), "rms_norm_eps": pick([1e-6, 1e-2]), "rope_theta": pick([50.0, 1e6])}
    head = {"head_dim": pick([6, 8, 24])}
    biased = dict.fromkeys(("attention_bias", "mlp_bias"), pick([False, True]))
    sliding = {"use_sliding_window": seed % 3 != 2, "sliding_window": window}
    placed = {"layer_types": types} if seed % 3 == 1 else {"max_window_layers": 1}
    own = {
        "llama": head | biased | {"hidden_act": pick(["silu", "gelu_pytorch_tanh"])},
        "mistral": head | {"sliding_window": None if seed % 3 == 2 else window},
        "qwen2": sliding | placed,
        "qwen3": head | sliding | placed,
        "smollm3": biased | sliding | pick([{"no_rope_layer_interval": 2}, {"no_rope_layers": [0, 1, 1, 0][:layers]}]),
        "phi3": {"rope_scaling": None, "sliding_window": window, "partial_rotary_factor": pick([0.5, 0.75, 1.0])},
        "olmo2": {},
        "gemma3_text": head
        | ({"layer_types": types} if seed % 2 else {"sliding_window_pattern": 3})
        | {"sliding_window": window, "rope_local_base_freq": 20.0, "query_pre_attn_scalar": pick([5, 16])}
        | {"final_logit_softcapping": [4.0, None][seed % 2]},
    }
    return common | own[family]
