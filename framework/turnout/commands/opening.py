"""The recipe under which a trained model is used: what its run recorded, less what belonged to that machine."""

import json
import shlex
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from turnout.base.errors import UserError
from turnout.base.hardware import Device, World, find_device
from turnout.base.storage import any_path
from turnout.checkpoints.blocks import without_kernels
from turnout.checkpoints.format import Checkpoint, State
from turnout.checkpoints.origin import open_pretrained, with_base, with_block_for
from turnout.checkpoints.pretrained import Pretrained, is_run, open_run
from turnout.contracts.shape import ModelShape
from turnout.recipe.document import Node, Origin, as_node, read_override
from turnout.recipe.merging import BASE
from turnout.recipe.recipe import RECORD, Recipe, load_recipe
from turnout.recipe.sizes import model_sizes
from turnout.registry.discovery import Registry

_ALWAYS_APPLICABLE = ("device", "precision", "block", "plugins", "model.seq_len", "data.tokenizer")
_INIT_FROM = "model.init_from"
_RECORDED_DATA = ("train", "val", "val_fraction", "mask_documents", "end_of_document", "loss_on", "chat_date")


@dataclass(frozen=True)
class Opened:
    """A trained model, and how this process is to run it. No weight has been read yet."""

    model: Pretrained
    state: State | None
    """Its checkpoint's, if it is a run."""
    recipe: Recipe
    device: Device
    shape: ModelShape


def open_model(reference: str, overrides: Sequence[str], applicable: Collection[str], world: World) -> Opened:
    """A run or a Hugging Face model. `applicable` are the keys and sections, beyond the usual, that may be set."""
    state = None
    if is_run(any_path(reference)):
        saved = with_named_base(open_run(any_path(reference), world if world.size > 1 else None), overrides)
        model, state = Pretrained.of(saved), saved.state
        applicable = [*applicable, *base_keys(state)]
    else:
        model = open_pretrained(reference, registry_for(overrides))
    # Compiling takes longer than most evaluations.
    recorded = {"train": {"compile": False}} | (_recorded(state) if state else {"block": model.block})
    if state is None and model.dtype.itemsize >= 4:
        recorded["precision"] = {"dtype": "fp32"}

    def load() -> Recipe:
        with naming_plugins(state, overrides):
            return load_recipe(BASE, overrides, between=[as_node(recorded, Origin(reference, Path.cwd()))])

    recipe = load()
    refuse_others(overrides, (*_ALWAYS_APPLICABLE, *applicable))
    device = find_device(recipe.settings.device, world)
    if state is not None and not _suits(state, device):
        del recorded["precision"]
        recipe = load()
    if device.type == "cuda":
        torch.cuda.set_device(device.torch)
    recipe = with_block_for(model, recipe, reference)
    return Opened(model, state, recipe, device, ModelShape(**model_sizes(recipe, model.shape)))


def with_named_base(saved: Checkpoint, overrides: Sequence[str]) -> Checkpoint:
    """A checkpoint with its base, if it needs one. `model.init_from` says where that has moved to."""
    if not base_keys(saved.state):
        return saved
    named = load_recipe(BASE, _setting(_INIT_FROM, overrides)).settings.model.init_from
    with naming_plugins(saved.state, overrides):
        return with_base(saved, named, registry_for(overrides))


def base_keys(state: State) -> list[str]:
    """The overrides that apply only to a run whose checkpoints leave its base out."""
    return [_INIT_FROM] if state.adaptation and state.adaptation.base else []


def _setting(key: str, overrides: Sequence[str]) -> list[str]:
    return [override for override in overrides if given_keys([override]).keys() == {key}]


def registry_for(overrides: Sequence[str]) -> Registry:
    """The installed plugins, and those that the overrides name."""
    naming = _setting("plugins", overrides)
    return load_recipe(BASE, naming).registry if naming else Registry.installed()


def unloaded_plugins(state: State | None, overrides: Sequence[str]) -> str | None:
    """What to tell the user if the run had unpackaged plugins, and this command names none."""
    if state is None or not (plugins := state.recipe["plugins"]) or "plugins" in given_keys(overrides):
        return None
    return (
        "The run was trained with unpackaged plugins. Loading one runs its code, so a checkpoint alone never does. "
        f"If you trust them, name them again: {shlex.quote('plugins=' + json.dumps(plugins, ensure_ascii=False))}"
    )


@contextmanager
def naming_plugins(state: State | None, overrides: Sequence[str]) -> Iterator[None]:
    """Add to a user's error that the run's plugins were not loaded, which may be its cause."""
    try:
        yield
    except UserError as error:
        if (advice := unloaded_plugins(state, overrides)) is None:
            raise
        raise UserError(f"{error}\n{advice}") from error


def _recorded(state: State) -> dict[str, Any]:
    """The settings that decide what the model computes, and on which data it was validated."""
    recipe = state.recipe
    block = without_kernels(recipe["block"])
    data = {key: recipe["data"][key] for key in _RECORDED_DATA if key in recipe["data"]}
    precision = {key: value for key, value in recipe["precision"].items() if key != "matmul"}  # That is for training.
    recorded = {"seed": recipe["seed"], "block": block, "precision": precision, "data": data}
    return recorded | ({"adapter": state.adaptation.adapter} if state.adaptation else {})


def _suits(state: State, device: Device) -> bool:
    """Whether to keep the run's precision, so that results repeat. Other hardware may only emulate its dtype."""
    record = state.recipe[RECORD]
    return bool(record["dtypes"]["compute"] == "fp32" or record["hardware"]["name"] == device.name)


def given_keys(overrides: Sequence[str]) -> dict[str, Node]:
    """The dotted key of each value that the overrides set."""

    def walk(node: Node, path: tuple[str, ...]) -> Iterator[tuple[str, Node]]:
        if isinstance(node.content, dict):
            for key, child in node.content.items():
                yield from walk(child, (*path, key))
        else:
            yield ".".join(path), node

    return {key: node for override in overrides for key, node in walk(read_override(override), ())}


def refuse_others(overrides: Sequence[str], applicable: Sequence[str]) -> None:
    for key, node in given_keys(overrides).items():
        if not any(f"{key}.".startswith(f"{allowed}.") for allowed in applicable):
            raise node.error(key, f"this command cannot apply it. It can apply: {', '.join(sorted(applicable))}.")
