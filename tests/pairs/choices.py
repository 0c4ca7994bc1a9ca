"""The choices that a recipe makes, and a few recipes in which every pair of them occurs."""

import random
from itertools import combinations, product

_SIZES = "model={n_layers: 2, n_heads: 4, n_kv_heads: 2, d_model: 32, d_mlp: 48}"
_LLAMA = _SIZES, "model={norm: rmsnorm, mlp: swiglu, positions: rope, bias: false}"

# Each choice is some overrides. FOLDER stands for the folder that holds the data and the models.
CHOICES = {
    "model": {
        "standard": (_SIZES, "block=standard", "model.dropout=0.1"),
        "optimized": (*_LLAMA, "model.window=[8, null]", "model.qk_norm=head"),
        "gpt_neox": (_SIZES, "block=gpt_neox", "model={positions: rope, n_kv_heads: 4}"),
        "gemma3": (*_LLAMA, "block=gemma3", "model={mlp: geglu, qk_norm: head}"),
        "moe": (*_LLAMA, "block={name: moe, experts: 4}"),
        "moe with a bias": (*_LLAMA, "block={name: moe, experts: 4, shared: 1, balance: bias, dense_layers: 1}"),
        "outside block": (*_LLAMA, "plugins=turnout_sandwich", "block=sandwich"),
        **{f"imported {name}": (f"model.init_from=FOLDER/{name}",) for name in ("gpt2", "olmo2", "qwen3_moe")},
    },
    "tuning": {
        "all weights": (),
        "lora": ("adapter={name: lora, rank: 4}",),
        "lora with dropout": ("adapter={name: lora, rank: 2, dropout: 0.1, targets: [attention]}",),
        "frozen": ("train.freeze=[tokens, blocks.0]",),
    },
    "matmul": {
        "wide": (),
        **{name: (f"precision.matmul={name}", "block.kernels=reference") for name in ("int8", "fp8")},
    },
    "policy": {
        "fp32": ("precision.dtype=fp32",),
        "default": ("precision.name=default", "precision.dtype=bf16"),
        "pure": ("precision.name=pure", "precision.dtype=bf16"),
        "fp16": ("precision.name=full", "precision.dtype=fp16", "mixin={name: fp16, initial_scale: 256}"),
    },
    "optimizer": {"adamw": (), "muon": ("optimizer=muon",)},
    "mesh": {axis: (f"mesh.{axis}=2",) for axis in ("dp_shard", "dp_replicate", "cp", "tp", "pp", "ep")},
    "memory": {"kept": (), "recomputed": ("train.activation_checkpointing=true", "train.micro_batch=1")},
    "data": {
        "text": ("data.train=FOLDER/corpus.txt",),
        "documents": ("data.train=FOLDER/prepared", "data.mask_documents=true"),
        "chats": ("data.train=FOLDER/chats.jsonl",),
        "mixture": ("data.train=[{path: FOLDER/prepared, weight: 1}, {path: FOLDER/chats.jsonl, weight: 2}]",),
    },
    "callback": {
        "none": (),
        "layer_stats": ("callbacks=[{name: layer_stats, every: 1}]",),
        "samples": ("callbacks=[{name: samples, every: 2, max_tokens: 2, prompts: [the]}, early_stop]",),
    },
    "goes on": {"resumed": (), "branched": ()},
    "storage": {"local": (), "bucket": ()},
}

REFUSED = {
    frozenset({("mesh", "ep"), ("model", model)}): "this block has none"
    for model in CHOICES["model"]
    if "moe" not in model
}
"""The pairs that cannot train, with words of the error. docs/recipes.md lists them."""
NOT_EXPORTED = {"moe with a bias": "balancing", "outside block": "sandwich"}


def pairs_of(recipe):
    return set(map(frozenset, combinations(recipe.items(), 2)))


def all_pairs():
    axes = [[(kind, name) for name in names] for kind, names in CHOICES.items()]
    return [frozenset(pair) for two in combinations(axes, 2) for pair in product(*two)]


def cover(seed):
    """Recipes as a choice of each kind. Each starts from a pair that is missing, and adds as many others as it can."""
    chance, missing, recipes = random.Random(seed), dict.fromkeys(all_pairs()), []
    while missing:
        recipe = dict(sorted(next(iter(missing))))
        for kind in chance.sample(list(CHOICES), len(CHOICES)):
            gains = {}
            for name in chance.sample(list(CHOICES[kind]), len(CHOICES[kind])):
                added = {frozenset({(kind, name), chosen}) for chosen in recipe.items()}
                if not added & REFUSED.keys():
                    gains[name] = len(added & missing.keys())
            recipe.setdefault(kind, max(gains, key=gains.get, default=None))
        recipes.append({kind: recipe[kind] for kind in CHOICES})
        # A recipe that is refused shows nothing about its other pairs.
        for pair in pairs_of(recipe) & REFUSED.keys() or pairs_of(recipe):
            missing.pop(pair, None)
    return recipes
