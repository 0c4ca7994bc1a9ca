"""A Transformers `config.json`, and the settings in it that most families write alike."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, TypeAdapter, ValidationError

from turnout.base.errors import UserError
from turnout.contracts.shape import RopeScaling

RecipeKeys = dict[str, Any]
"""Values by their dotted key in a recipe, such as `model.n_layers` or `block.name`."""

_ORIGINAL = "original_max_position_embeddings"
_SCALING_OPTIONS = {
    "linear": (),
    "llama3": ("low_freq_factor", "high_freq_factor"),
    "yarn": ("beta_fast", "beta_slow", "attention_factor", "truncate"),
}
"""Transformers and `RopeScaling` have the same names for these."""
_ROPE_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", _ORIGINAL, "finetuned"}
_ROPE_KEYS |= {"mscale", "mscale_all_dim", *(key for keys in _SCALING_OPTIONS.values() for key in keys)}
_adapter = cache(TypeAdapter)


@dataclass(frozen=True)
class ModelConfig:
    """The file's values over the architecture's defaults. Each method raises a `UserError` that names the key."""

    values: Mapping[str, Any]
    prefix: str = ""
    """The key that these values lie under, with a dot."""

    def get(self, key: str, kind: Any = Any, default: Any = ...) -> Any:
        """A value, checked against a type. Without a default, it must be there."""
        if key not in self.values and default is ...:
            raise UserError(f"{self.prefix}{key} is missing.")
        try:
            return _adapter(kind).validate_python(self.values[key]) if key in self.values else default
        except ValidationError as error:
            raise self.invalid(key, error) from None

    def section(self, key: str) -> "ModelConfig":
        """The mapping under a key, which may be absent or null."""
        return ModelConfig(self.get(key, dict[str, Any] | None, None) or {}, f"{self.prefix}{key}.")

    def refusal(self, key: str, implemented: str) -> UserError:
        """The error for a value that would change the logits in a way that is not implemented."""
        return UserError(f"{self._quote(key)}, and Turnout implements only {implemented}.")

    def invalid(self, key: str, error: ValidationError) -> UserError:
        return UserError(f"{self._quote(key)}. {error.errors()[0]['msg']}.")

    def _quote(self, key: str) -> str:
        return f"{self.prefix}{key} is {json.dumps(self.values.get(key))[:200]}"

    @property
    def n_layers(self) -> int:
        return int(self.get("num_hidden_layers", Annotated[int, Field(gt=0, le=10_000)]))


def read_rope(config: ModelConfig, rope: ModelConfig | None = None) -> RecipeKeys:
    """`model.rope_theta`, `rope_fraction` and `rope_scaling`.

    Transformers 5 keeps them together in `rope_parameters`, or in the section `rope` if that is given. Transformers 4
    has `rope_scaling`, and the other two at the top level.
    """
    rope = rope or config.section("rope_scaling" if config.get("rope_scaling", default=None) else "rope_parameters")
    type_key = "rope_type" if "rope_type" in rope.values else "type"
    if (kind := rope.get(type_key, str, "default")) not in ("default", *_SCALING_OPTIONS):
        raise rope.refusal(type_key, f"default, {', '.join(_SCALING_OPTIONS)}")
    if unknown := rope.values.keys() - _ROPE_KEYS:
        raise rope.refusal(min(unknown), "rotary positions without it")

    def either(key: str, kind: Any, default: float) -> Any:
        return (rope if key in rope.values else config).get(key, kind, default)

    return {
        "model.rope_theta": either("rope_theta", PositiveFloat, 10_000.0),
        "model.rope_fraction": either("partial_rotary_factor", Annotated[float, Field(gt=0, le=1)] | None, 1.0) or 1.0,
        "model.rope_scaling": None if kind == "default" else _read_scaling(config, rope, kind),
    }


def _read_scaling(config: ModelConfig, rope: ModelConfig, kind: str) -> RopeScaling:
    scaling = {key: rope.get(key) for key in _SCALING_OPTIONS[kind] if rope.get(key, default=None) is not None}
    factor = rope.get("factor", PositiveFloat | None)
    if kind != "linear":
        positions = config.get("max_position_embeddings", PositiveInt)
        original = (config if _ORIGINAL in config.values else rope).get(_ORIGINAL, PositiveInt, positions)
        scaling["original_length"], factor = original, factor or positions / original
    scales = [rope.get(key, float | None, None) for key in ("mscale", "mscale_all_dim")]
    if kind == "yarn" and all(scales) and factor > 1:
        above, below = (0.1 * scale * math.log(factor) + 1 for scale in scales)
        scaling.setdefault("attention_factor", above / below)
    try:
        return TypeAdapter(RopeScaling).validate_python(scaling | {"type": kind, "factor": factor})
    except ValidationError as error:
        raise config.invalid(rope.prefix.removesuffix("."), error) from None


def write_rope(keys: RecipeKeys) -> dict[str, Any]:
    """`rope_theta` and `rope_scaling` as Transformers 4 has them, which Transformers 5 reads too."""
    written = None
    if (scaling := keys["model.rope_scaling"]) is not None:
        given = {key: scaling[key] for key in ("factor", *_SCALING_OPTIONS[scaling["type"]])}
        given = {"rope_type": scaling["type"], _ORIGINAL: scaling["original_length"]} | given
        # Transformers 4 warns of any `truncate`, which is true unless it is given.
        written = {key: value for key, value in given.items() if value is not None and value is not True}
    return {"rope_theta": keys["model.rope_theta"], "rope_scaling": written}


def read_windows(config: ModelConfig, window: int | None, sliding: Sequence[bool]) -> list[int | None]:
    """`model.window` from `layer_types`. Where that is absent, `sliding` says which layers have the window."""
    types = config.get("layer_types", list[Literal["full_attention", "sliding_attention"]] | None, None)
    if types is not None:
        sliding = [each == "sliding_attention" for each in types]
    if len(sliding) != config.n_layers:
        raise config.refusal("layer_types", f"one for each of the {config.n_layers} layers")
    if window is None and any(sliding):
        raise UserError("layer_types has sliding layers, and no sliding_window is in use.")
    return [window if each else None for each in sliding]


def write_windows(keys: RecipeKeys) -> dict[str, Any]:
    """`sliding_window` and `layer_types`."""
    windows = keys["model.window"]
    types = ["sliding_attention" if window else "full_attention" for window in windows]
    return {"sliding_window": max(filter(None, windows), default=None), "layer_types": types}
