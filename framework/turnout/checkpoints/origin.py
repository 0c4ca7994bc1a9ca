"""The model that a reference names, a run or a Hugging Face model, and the block that a recipe then runs."""

from dataclasses import replace

from turnout.base.errors import UserError
from turnout.base.storage import local_path
from turnout.checkpoints.blocks import choose_block, computes_alike
from turnout.checkpoints.huggingface.importing import open_hugging_face
from turnout.checkpoints.pretrained import Pretrained, is_run, open_run
from turnout.contracts.block import STANDARD_LAYOUT
from turnout.recipe.recipe import Recipe
from turnout.registry.discovery import Registry


def open_pretrained(reference: str, registry: Registry | None = None) -> Pretrained:
    """The model that `model.init_from` names."""
    path = local_path(reference)
    return Pretrained.of(open_run(path)) if is_run(path) else open_hugging_face(reference, registry)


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
