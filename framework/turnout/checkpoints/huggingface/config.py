"""Between a `ModelShape` and a Transformers `config.json`."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from turnout.base.errors import UserError
from turnout.checkpoints.huggingface.architectures import ARCHITECTURES, Architecture, architecture_for
from turnout.contracts.shape import MlpKind, ModelShape
from turnout.recipe.settings import ModelSettings

USUAL_SEQ_LEN = 2048
"""An imported model's `seq_len`, unless it has fewer positions or the recipe gives one."""

_ACTIVATIONS: dict[MlpKind, tuple[str, ...]] = {
    "gelu": ("gelu", "gelu_python"),
    "gelu_tanh": ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"),
    "swiglu": ("silu", "swish"),
}
"""Transformers' names for each function. Export writes the first."""

_FIXED_IN_ALL: dict[str, Any] = {
    "is_causal": True,
    "quantization_config": None,
    "partial_rotary_factor": 1.0,
    "rope_interleaved": False,
    "pruned_heads": {},
}
_OF_THE_ORIGINAL = ("architectures", "auto_map", "_name_or_path", "tokenizer_class")
"""Keys that name code or files of an imported model, which an export does not have."""


def write_config(architecture: Architecture, shape: ModelShape) -> dict[str, Any]:
    """The config of a shape that the architecture expresses."""
    # Rotary positions have no embedding, so a run may have trained on more than `max_positions`.
    fields = vars(shape) | {"mlp": _ACTIVATIONS[shape.mlp][0], "max_positions": max(shape.max_positions, shape.seq_len)}
    config = {
        "architectures": [architecture.class_name],
        "model_type": architecture.model_type,
        **{key: fields[name] for name, key in architecture.keys.items()},
        **{key: shape.dropout if used else 0.0 for key, used in architecture.dropouts.items()},
        **architecture.fixed,
    }
    config |= {key: config[other] for key, other in architecture.repeats.items()}
    if isinstance(architecture.bias, tuple):
        config |= dict.fromkeys(architecture.bias, shape.bias)
    if shape.positions == "rope":
        config["rope_theta"] = shape.rope_theta
    return config


def export_config(shape: ModelShape, imported: Mapping[str, Any]) -> tuple[Architecture, dict[str, Any]]:
    """A trained model's config. If it was `imported` with one, that is kept but for what training changed."""
    if not imported:
        architecture = architecture_for(shape)
        return architecture, write_config(architecture, shape)
    architecture, original = read_config(imported)
    before, after = write_config(architecture, original), write_config(architecture, shape)
    # Keys that the file lacks are written too: Transformers 4 does not find `rope_theta` where version 5 puts it.
    unsaid = {key: value for key, value in after.items() if key not in architecture.dropouts}
    kept = {key: value for key, value in imported.items() if key not in _OF_THE_ORIGINAL}
    config = unsaid | kept | {key: value for key, value in after.items() if value != before[key]}
    if shape.seq_len > ((architecture.defaults | config).get("sliding_window") or shape.seq_len):
        config["sliding_window"] = None  # It has now been trained to attend further.
    return architecture, config


def read_config(written: Mapping[str, Any]) -> tuple[Architecture, ModelShape]:
    """The model that a config describes. Raises `UserError` for any setting that would change its logits unseen."""
    model_type = written.get("model_type")
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        raise _unimplemented("model_type", model_type, ", ".join(ARCHITECTURES))
    architecture = ARCHITECTURES[model_type]
    config = architecture.defaults | dict(written)
    if architecture.positions == "rope":
        config |= _rope(config)
    if "AutoModelForCausalLM" in str(config.get("auto_map")):
        raise UserError("auto_map says that the model needs code of its own, which Turnout never runs.")
    for key, value in (_FIXED_IN_ALL | architecture.fixed).items():
        if config.get(key, value) != value:
            raise _unimplemented(key, config[key], json.dumps(value))

    fields = {name: _required(config, key) for name, key in architecture.keys.items()}
    fields |= {"mlp": _mlp(architecture, fields["mlp"]), "bias": _bias(architecture, config)}
    if architecture.positions == "rope":
        fields["rope_theta"] = config.get("rope_theta", 10_000.0)
    shape = _shape(architecture, fields)

    if config.get("head_dim") not in (None, shape.head_dim):
        raise _unimplemented("head_dim", config["head_dim"], f"the width over the heads, {shape.head_dim}")
    window = config.get("sliding_window")
    if window is not None and not (isinstance(window, int) and window >= shape.max_positions):
        raise _unimplemented("sliding_window", window, "attention over all positions")
    return architecture, shape


def _unimplemented(key: str, value: Any, implemented: str) -> UserError:
    return UserError(f"{key} is {json.dumps(value)[:200]}, and Turnout implements only {implemented}.")


def _required(config: Mapping[str, Any], key: str) -> Any:
    if key not in config:
        raise UserError(f"{key} is missing.")
    return config[key]


def _mlp(architecture: Architecture, activation: Any) -> MlpKind:
    for kind in architecture.mlps:
        if activation in _ACTIVATIONS[kind]:
            return kind
    names = ", ".join(name for kind in architecture.mlps for name in _ACTIVATIONS[kind])
    raise _unimplemented(architecture.keys["mlp"], activation, names)


def _bias(architecture: Architecture, config: Mapping[str, Any]) -> bool:
    if isinstance(architecture.bias, bool):
        return architecture.bias
    flags = {bool(_required(config, key)) for key in architecture.bias}
    if len(flags) > 1:
        raise UserError(f"{' and '.join(architecture.bias)} differ, and Turnout has biases everywhere or nowhere.")
    return flags.pop()


def _rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that Transformers 5 keeps in `rope_parameters`, and earlier versions at the top level."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    given = config.get(key) or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise _unimplemented(key, given, "one kind of rotary positions for all layers")
    if given.get("rope_type", given.get("type", "default")) != "default":
        raise _unimplemented(key, given, "the rope_type default")
    return {key: given[key] for key in ("rope_theta", "partial_rotary_factor") if key in given}


def _shape(architecture: Architecture, fields: dict[str, Any]) -> ModelShape:
    """Check the values as a recipe's are checked, and fill in those that a config may leave null."""
    given = {name: value for name, value in fields.items() if value is not None or name not in ("n_kv_heads", "d_mlp")}
    try:
        settings = ModelSettings(**given, norm=architecture.norm, positions=architecture.positions)
        sizes: dict[str, Any] = {"n_kv_heads": settings.n_heads, "d_mlp": 4 * settings.d_model}
        sizes |= settings.model_dump(exclude_unset=True)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        raise UserError(f"{architecture.keys.get(name, name)} is {fields[name]!r:.60}. {problem['msg']}.") from None
    if "auto" in sizes.values():
        raise UserError("a size is 'auto', not a number.")
    shape = ModelShape(**sizes, seq_len=min(sizes["max_positions"], USUAL_SEQ_LEN))
    if shape.d_model % shape.n_heads or shape.n_heads % shape.n_kv_heads:
        raise UserError(
            f"{shape.n_heads} heads, {shape.n_kv_heads} for keys, do not divide a width of {shape.d_model}."
        )
    return shape
