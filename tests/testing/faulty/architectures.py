from turnout.api import Architecture
from turnout_plugins.architectures.llama import Mistral


def mistral_with(**changes):
    return type("Wrong", (Mistral,), {"__module__": __name__, **changes})()


def without(table, key):
    return {other: value for other, value in table.items() if other != key}


SWAPPED = Architecture.layer_names | {"mlp.gate": "mlp.up_proj", "mlp.up": "mlp.gate_proj"}

FAULTS = {
    "swaps two tensors": (mistral_with(layer_names=SWAPPED), "The logits are .* away from Transformers'"),
    "lacks a name": (mistral_with(layer_names=without(SWAPPED, "mlp_norm")), "no name for .*mlp_norm.weight"),
    "overlooks a key": (
        mistral_with(model_type="granite", window_key=None, examples=({"attention_multiplier": 8**-0.5},)),
        r"With \w+_multiplier=.* Map that key",
    ),
    "has a wrong default": (
        mistral_with(defaults=Mistral.defaults | {"rms_norm_eps": 0.1}),
        "Without rms_norm_eps .* `defaults`",
    ),
    "writes too little": (
        mistral_with(write=lambda self, keys: without(Mistral.write(self, keys), "sliding_window")),
        "`read` does not find .* model.window=5",
    ),
    "names another class": (mistral_with(class_name="LlamaForCausalLM"), "as MistralForCausalLM"),
}
