"""The model that a reference names, a run or a Hugging Face model, and the block that a recipe then runs."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import partial

from turnout.base.errors import UserError
from turnout.base.storage import any_path
from turnout.checkpoints.blocks import choose_block, computes_alike
from turnout.checkpoints.format import Checkpoint, State, list_checkpoints
from turnout.checkpoints.growth import with_rows
from turnout.checkpoints.huggingface.importing import open_hugging_face
from turnout.checkpoints.merging import merged
from turnout.checkpoints.positions import load_repeating_positions
from turnout.checkpoints.pretrained import Pretrained, fingerprint_of, is_run, open_run
from turnout.checkpoints.store import CheckpointStore
from turnout.contracts.block import STANDARD_LAYOUT
from turnout.recipe.recipe import Recipe
from turnout.registry.discovery import Registry

_FOR_THIS_RUN = "Put it back, or say where it or a copy is now: model.init_from=PATH"
_FOR_ANOTHER_RUN = "Put it back, or start from what `turnout export RUN DIR model.init_from=PATH` writes."


def open_pretrained(reference: str, registry: Registry | None = None) -> Pretrained:
    """The model that `model.init_from` names."""
    path = any_path(reference)
    return as_plain_model(open_run(path), registry) if is_run(path) else open_hugging_face(reference, registry)


def as_plain_model(saved: Checkpoint, registry: Registry | None = None) -> Pretrained:
    """A checkpoint to start from, with any adapter merged."""
    if saved.state.adaptation is None:
        return Pretrained.of(saved)
    registry = registry or Registry.installed()
    return merged(Pretrained.of(with_base(saved, None, registry, _FOR_ANOTHER_RUN)), registry)


def with_base(saved: Checkpoint, named: str | None, registry: Registry, remedy: str = _FOR_THIS_RUN) -> Checkpoint:
    """A checkpoint that loads all of its weights. One with an adapter finds its base at `named`, or where it was."""
    if (adaptation := saved.state.adaptation) is None or (base := adaptation.base) is None:
        return saved
    reference = base.location if named is None or is_same_reference(named, saved.state) else named
    try:
        model = _open_base(reference, base.fingerprint, registry)
    except UserError as error:
        raise UserError(
            f"{saved.path} holds only an adapter, and needs the model that it was trained on, which was at "
            f"{base.location}. {remedy}\n{error}"
        ) from error
    if (rows := saved.state.shape.vocab_size) > model.shape.vocab_size:
        model = with_rows(model, rows)
    found = adaptation.model_copy(update={"base": model.base})
    load = partial(load_repeating_positions, model.load, model.shape.max_positions)
    return replace(saved, state=saved.state.model_copy(update={"adaptation": found}), load_base=load)


def is_same_reference(named: str, state: State) -> bool:
    """Whether a recipe's `model.init_from` is what a saved run's was."""
    recorded = state.recipe["model"]["init_from"] or ""
    # A path that no longer exists stays as it was typed, where the record has it in full.
    gone = not os.path.isabs(named) and recorded.endswith(os.sep + os.path.normpath(named).lstrip("./"))  # noqa: PTH117
    return recorded == named or gone


def _open_base(reference: str, fingerprint: str, registry: Registry) -> Pretrained:
    """Of a run's checkpoints, the one with this fingerprint is taken, and not the newest."""
    if not any_path(reference).is_dir() and any_path(reference).is_absolute():
        raise UserError(f"There is nothing at {reference}.")
    for checkpoint in list_checkpoints(CheckpointStore(any_path(reference)).checkpoints):
        with suppress(OSError):
            if fingerprint_of(checkpoint) == fingerprint:
                reference = str(checkpoint)
    model = open_pretrained(reference, registry)
    if model.fingerprint != fingerprint:
        raise UserError(f"{reference} holds another model.")
    return model


def with_block_for(model: Pretrained, recipe: Recipe, reference: str) -> Recipe:
    """The recipe with the model's block, unless it names one. That must then compute the same."""
    asked, named = recipe.block, recipe.names("block")
    try:
        needed = choose_block(model.block, recipe.registry)
    except UserError as error:
        if named:
            return recipe  # There is nothing to compare with, but the parameters' names.
        raise recipe.error(
            "model.init_from",
            f"{reference} needs the block {model.block['name']}. Install its package, or name its file in `plugins`."
            f"\n{error}",
        ) from error
    if needed.options.layout == asked.options.layout == STANDARD_LAYOUT:
        return recipe

    same = not named or asked.offer == needed.offer
    if same:
        given = {key: getattr(asked.options, key) for key in asked.options.model_fields_set}
        asked = choose_block({**model.block, **given}, recipe.registry)
        for key in model.block.keys() & given.keys() if model.block_is_exact else ():
            if given[key] != (wanted := getattr(needed.options, key)):
                raise recipe.error(
                    f"block.{key}", f"the recipe says {given[key]}, but {reference} has {wanted}. Leave the key out."
                )
    # A run records all of its block's options, and a later one may set them otherwise on purpose.
    if (model.block_is_exact or not same) and not computes_alike(asked.options, needed.options, model.shape):
        raise recipe.error(
            "block",
            f"'{asked.name}', with these options, does not compute what {reference} does, which needs the block "
            f"'{needed.name}'. Leave `block` out, and that one is chosen. A block that has the standard one's "
            "parameters and mathematics says so with `layout = STANDARD_LAYOUT`.",
        )
    return replace(recipe, block=asked)
