"""What a run starts from: its data and any trained model, which together settle the model's shape."""

from collections.abc import Callable
from datetime import date

from turnout.checkpoints.format import Checkpoint
from turnout.checkpoints.growth import with_rows
from turnout.checkpoints.origin import open_pretrained, with_block_for
from turnout.checkpoints.pretrained import Pretrained
from turnout.contracts.shape import ModelShape
from turnout.data.agreement import agreed_tokenizer
from turnout.data.corpus import Data
from turnout.data.held_out import with_data_settings
from turnout.recipe.recipe import Recipe
from turnout.recipe.sizes import model_sizes


def open_inputs(
    recipe: Recipe, origin: Pretrained | None, open_data: Callable[..., Data], saved: Checkpoint | None
) -> tuple[Recipe, ModelShape, Data, Pretrained | None]:
    """The recipe gets the block that the model needs. `origin` stands in for `model.init_from`."""
    if origin is None and recipe.settings.model.init_from is not None:
        origin = open_pretrained(recipe.settings.model.init_from, recipe.registry)
    if saved is not None and saved.state.parent is not None:
        origin = Pretrained.of(saved, origin.fingerprint if origin else None)
    reference = str(recipe.settings.branch_from or recipe.settings.model.init_from or "the model")
    if origin is not None:
        recipe = with_block_for(origin, recipe, reference)
    gained = _missing_rows(recipe, origin) if origin else 0
    if origin and gained:
        origin = with_rows(origin, origin.shape.vocab_size + gained)
    sizes = model_sizes(recipe, origin.shape if origin else None)
    tokenizer = origin.tokenizer if origin else None
    data = open_data(recipe, seq_len=sizes["seq_len"], model_tokenizer=tokenizer, vocab_size=sizes["vocab_size"])
    guessed = origin and not tokenizer and recipe.settings.data.tokenizer == "auto"
    if guessed and data.tokenizer and data.tokenizer.vocab_size != data.vocab_size:
        raise recipe.error(
            "data.tokenizer",
            f"{reference} records no tokenizer, and its {data.vocab_size:,} token ids are not "
            f"those of '{data.tokenizer.name}'. Name the tokenizer that it was trained with.",
        )
    if gained:
        data.notes.append(f"The model gains {gained:,} row(s) for new token ids, each the mean of its other rows.")
    if data.packed and recipe.settings.data.chat_date == "auto":  # A resume on a later day must get the same tokens.
        recipe = with_data_settings(recipe, chat_date=date.today())
    sizes["vocab_size"] = data.vocab_size
    return recipe, ModelShape(**sizes), data, origin


def _missing_rows(recipe: Recipe, origin: Pretrained) -> int:
    """How many more ids the run's tokenizer has than the model has rows."""
    tokenizer = agreed_tokenizer(recipe, [], origin.tokenizer)
    return max(0, tokenizer.vocab_size - origin.shape.vocab_size) if tokenizer else 0
