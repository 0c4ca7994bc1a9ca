"""Between a Transformers `config.json` and a model's shape and block, through the architecture plugins."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError

from turnout.base.errors import UserError
from turnout.checkpoints.blocks import BlockSettings, choose_block, computes_alike
from turnout.contracts.architecture import Architecture
from turnout.contracts.block import STANDARD_LAYOUT
from turnout.contracts.model_config import ModelConfig, RecipeKeys
from turnout.contracts.shape import ModelShape
from turnout.model.block import BlockBuilder
from turnout.recipe.recipe import Choice
from turnout.recipe.settings import ModelSettings
from turnout.registry.discovery import Offer, Registry
from turnout.registry.hooks import PROJECT

USUAL_SEQ_LEN = 2048
"""An imported model's `seq_len`, unless it has fewer positions or the recipe gives one."""
_OF_THE_ORIGINAL = ("architectures", "auto_map", "_name_or_path", "tokenizer_class")
"""Keys that name code or files of an imported model, which an export does not have."""
_MAY_BE_NULL = ("n_kv_heads", "d_mlp", "head_dim")


@dataclass(frozen=True)
class Described:
    """A config, and the model that an architecture reads in it."""

    config: dict[str, Any]
    architecture: Architecture
    shape: ModelShape
    block: Choice[BlockBuilder]

    @property
    def block_settings(self) -> BlockSettings:
        """The block's name, and the options that the config decides."""
        return {"name": self.block.offer.qualified_name, **self.block.options.model_dump(exclude_unset=True)}


def read_config(config: Mapping[str, Any], registry: Registry) -> Described:
    """Raises `UserError` for any setting that would change the logits unseen."""
    known, broken = _architectures(registry)
    refusals = []
    for architecture in known.values():
        if architecture.model_type == config.get("model_type"):
            try:
                return describe(architecture, config, registry)
            except UserError as error:
                refusals.append(error)
    types = ", ".join(dict.fromkeys(architecture.model_type for architecture in known.values()))
    unknown = ModelConfig(config).refusal("model_type", f"{types}. An `architecture` plugin can add one")
    raise refusals[-1] if refusals else UserError("\n".join([str(unknown), *broken]))


def describe(architecture: Architecture, written: Mapping[str, Any], registry: Registry) -> Described:
    """What one architecture reads in a config."""
    config = ModelConfig(architecture.defaults | dict(written))
    keys = architecture.read(config)
    shape = _shape(architecture, config, _section(keys, "model"))
    if config.get("head_dim", default=None) not in (None, shape.head_dim):
        raise config.refusal("head_dim", f"the width over the heads, {shape.head_dim}")
    return Described(dict(written), architecture, shape, choose_block(_section(keys, "block"), registry))


def export_config(
    shape: ModelShape, block: Choice[BlockBuilder], imported: Mapping[str, Any], registry: Registry, name: str = "auto"
) -> Described:
    """A trained model's config. If it was `imported` with one, that is kept but for what training changed.

    The shape of the result may have biases, or key and value heads, that the trained one lacks.
    """
    known, broken = _architectures(registry)
    if name.lower() != "auto":
        offer = registry.find("architecture", name)
        known = {offer: offer.load()()}
    elif imported:
        # Another family's config would lose the settings that the model came with.
        known = {offer: each for offer, each in known.items() if each.model_type == imported.get("model_type")}
        if not known:
            read_config(imported, registry)
    padded, reasons = list[Described](), []
    for offer, architecture in known.items():
        if padded and offer.plugin != PROJECT:
            break  # No installed package may change what a built-in exports.
        try:
            if _is_for(architecture, block, registry):
                padded.append(write_config(architecture, shape, block, imported, registry))
                if not _differences(shape, padded[-1].shape, block.options):
                    return padded[-1]
        except UserError as error:
            reasons.append(f"  {architecture.model_type}: {error}")
    if padded:
        return padded[0]
    if reasons:
        subject = f"norm={shape.norm}, mlp={shape.mlp}, positions={shape.positions} and this model's other keys:"
    else:
        subject = (
            f"the block {block.offer.qualified_name}. An `architecture` plugin can add one. A block that has the "
            "standard one's parameters and mathematics says so with `layout = STANDARD_LAYOUT`."
        )
    ending = "The model still works with eval, generate and model.init_from."
    heading = f"Export knows no Transformers architecture with {subject}"
    raise UserError("\n".join([heading, *reasons, *block.options.remarks(), *broken, ending]))


def write_config(
    architecture: Architecture,
    shape: ModelShape,
    block: Choice[BlockBuilder],
    imported: Mapping[str, Any],
    registry: Registry,
) -> Described:
    """A config in which the architecture reads this model. Raises `UserError` if it has none."""
    after = _write(architecture, shape, block)
    # Transformers would take its family's usual padding token, which this vocabulary may not have.
    drafts = [{"pad_token_id": None} | after]
    if imported.get("model_type") == architecture.model_type:
        original = describe(architecture, imported, registry)
        before = _write(architecture, original.shape, original.block)
        kept = {key: value for key, value in imported.items() if key not in _OF_THE_ORIGINAL}
        # Keys that the file lacks are written too: Transformers 4 does not find `rope_theta` where version 5 puts it.
        unsaid = {key: value for key, value in after.items() if key not in architecture.dropouts}
        changed = {key: value for key, value in after.items() if value != before.get(key)}
        drafts = [unsaid | kept | changed, kept | unsaid | changed]
    for draft in drafts:
        described = describe(architecture, draft, registry)
        different = _differences(shape, described.shape, block.options)
        lost = [key for key in different if not _is_padding(key, shape, described.shape)]
        if not lost and computes_alike(block.options, described.block.options, shape):
            return described
    if not lost:
        ours, theirs = (options.mathematics(shape) or {} for options in (block.options, described.block.options))
        named = ", ".join(f"{key}={value}" for key, value in ours.items() if theirs.get(key) != value)
        raise UserError(f"it cannot hold the options of the block '{block.name}'{f' ({named})' if named else ''}.")
    raise UserError(f"it cannot have {', '.join(f'model.{key}={shape.to_dict()[key]}' for key in lost[:3])}.")


def _architectures(registry: Registry) -> tuple[dict[Offer, Architecture], list[str]]:
    """Those that load, the built-in ones first, and what is wrong with any other plugin."""
    known, broken = {}, list(map(str, registry.failures))
    for offer in sorted(registry.of_kind("architecture"), key=lambda offer: offer.plugin != PROJECT):
        try:
            architecture = offer.load()()
            if not (hasattr(architecture, "model_type") and hasattr(architecture, "class_name")):
                raise UserError(f"The architecture '{offer.qualified_name}' must set model_type and class_name.")
            known[offer] = architecture
        except UserError as error:
            broken.append(str(error))
    return known, broken


def _is_for(architecture: Architecture, block: Choice[BlockBuilder], registry: Registry) -> bool:
    """Whether it names this block, or one with the same layout."""
    for name in (architecture.implied["block.name"], *architecture.other_blocks):
        if block.offer.answers_to(name):
            return True
        others = [offer for offer in registry.of_kind("block") if offer.answers_to(name)]
        if block.options.layout == STANDARD_LAYOUT and any(each.load().layout == STANDARD_LAYOUT for each in others):
            return True
    return False


def _write(architecture: Architecture, shape: ModelShape, block: Choice[BlockBuilder]) -> dict[str, Any]:
    keys = {f"model.{key}": value for key, value in _by_layer(shape).items()}
    keys |= {f"block.{key}": value for key, value in block.to_dict().items()}
    return {"architectures": [architecture.class_name], "model_type": architecture.model_type} | architecture.write(
        keys
    )


def _by_layer(shape: ModelShape) -> dict[str, Any]:
    layers = range(shape.n_layers)
    lists = {"window": list(map(shape.window_of, layers)), "rope_layers": list(map(shape.rotates, layers))}
    # Rotary positions have no embedding, so a run may have trained on more than `max_positions`.
    return shape.to_dict() | lists | {"max_positions": max(shape.max_positions, shape.seq_len)}


def _differences(one: ModelShape, other: ModelShape, block: BlockBuilder) -> list[str]:
    """The keys that make them two models with this block."""
    ours, theirs = (block.mathematics(shape) or {} for shape in (one, other))
    # A key that the block makes nothing of is no difference.
    other = replace(other, **{key: getattr(one, key) for key in ours.keys() & vars(one) if ours[key] == theirs[key]})

    def essence(shape: ModelShape) -> Iterator[tuple[str, Any]]:
        keys: dict[str, Any] = _by_layer(shape) | {"rope_fraction": shape.rotary_dim}
        keys["window"] = [size if size and size < keys["max_positions"] else None for size in keys["window"]]
        for key, value in keys.items():
            if key not in ("seq_len", "dropout", "init_std") and (one.positions == "rope" or "rope_" not in key):
                yield key, value

    return [key for (key, this), (_, that) in zip(essence(one), essence(other), strict=True) if this != that]


def _is_padding(key: str, trained: ModelShape, stored: ModelShape) -> bool:
    """Whether the logits stay as they are, with biases of zero or with key and value heads repeated."""
    repeats = stored.group == 1 and trained.qk_norm != "full"
    return {"bias": stored.bias, "qkv_bias": stored.has_qkv_bias, "n_kv_heads": repeats}.get(key, False)


def _section(keys: RecipeKeys, name: str) -> dict[str, Any]:
    return {key.removeprefix(f"{name}."): value for key, value in keys.items() if key.startswith(f"{name}.")}


def _shape(architecture: Architecture, config: ModelConfig, fields: dict[str, Any]) -> ModelShape:
    """Check the values as a recipe's are checked, and fill in those that a config may leave null."""
    given = {name: value for name, value in fields.items() if value is not None or name not in _MAY_BE_NULL}
    try:
        settings = ModelSettings(**given)
    except ValidationError as error:
        key = f"model.{error.errors()[0]['loc'][0]}"
        if key in architecture.config_keys:
            raise config.invalid(architecture.config_keys[key], error) from None
        raise UserError(f"the value that gives {key} is wrong. {error.errors()[0]['msg']}.") from None
    sizes: dict[str, Any] = {"n_kv_heads": settings.n_heads, "d_mlp": 4 * settings.d_model}
    sizes |= {name: getattr(settings, name) for name in settings.model_fields_set}
    if "auto" in sizes.values():
        raise UserError("a size is 'auto', not a number.")
    shape = ModelShape(**sizes, seq_len=1)
    if shape.n_heads % shape.n_kv_heads or ("head_dim" not in sizes and shape.d_model % shape.n_heads):
        raise UserError(
            f"{shape.n_heads} heads, {shape.n_kv_heads} for keys, do not divide a width of {shape.d_model}."
        )
    if shape.positions == "rope" and (shape.rotary_dim % 2 or not shape.rotary_dim):
        raise UserError(f"{shape.rotary_dim} features of each head are rotated, and Turnout rotates only pairs.")
    return replace(shape, seq_len=min(shape.max_positions, USUAL_SEQ_LEN))
